"""From scores to answers: calibration, thresholds, sets and folds."""
