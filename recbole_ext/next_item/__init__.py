"""Next-item recommendation: STAR-Rec, M2Rec, AutoCDSR and their baselines."""
