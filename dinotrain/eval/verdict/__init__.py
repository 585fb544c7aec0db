"""Says whether one model is better than another, during a run and in `dinotrain eval`."""
