"""`dinotrain search`: finds the nearest images in a folder of features."""
