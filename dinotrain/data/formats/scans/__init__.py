"""Reads the planes of DICOM files, NIfTI volumes and TIFF stacks as images."""
