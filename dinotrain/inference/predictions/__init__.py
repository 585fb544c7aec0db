"""`dinotrain predict`, and the files of predictions that it shares with `dinotrain eval`."""
