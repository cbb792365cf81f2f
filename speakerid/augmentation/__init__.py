"""Channel simulation, for training and calibration."""
