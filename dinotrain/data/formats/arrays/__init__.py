"""Reads images from HDF5 files and Zarr stores."""
