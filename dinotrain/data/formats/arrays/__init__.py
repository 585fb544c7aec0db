"""HDF5 and Zarr."""
