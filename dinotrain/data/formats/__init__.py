"""File formats that hold many images each."""
