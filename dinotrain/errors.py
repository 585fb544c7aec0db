class UserError(Exception):
    """A problem that the user can fix. The command line prints it as one line, without a traceback."""


def is_out_of_memory(error: BaseException) -> bool:
    """On a CPU, PyTorch raises a plain RuntimeError. This module must not import it."""
    return (
        isinstance(error, MemoryError)
        or type(error).__name__ == "OutOfMemoryError"
        or "t allocate memory" in str(error)
    )
