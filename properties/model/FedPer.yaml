# A client uploads only its encoder.
