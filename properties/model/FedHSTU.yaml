backbone: HSTU
