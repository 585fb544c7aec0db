"""DICOM, NIfTI and TIFF stacks."""
