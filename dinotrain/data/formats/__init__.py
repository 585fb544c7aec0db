"""Sources for formats that hold many images in one file. `containers.py` has their base class."""
