"""From scores to answers: tasks, calibration, thresholds and folds."""
