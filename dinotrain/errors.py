"""The package's exceptions and warnings, and functions that classify the exceptions of other libraries."""

import errno


class UserError(Exception):
    """A problem that the user can fix. The command line prints it as one line, without a traceback."""


class UnreadableImage(Exception):
    """A single image is corrupt. The rest of the dataset can still be used."""


class DataOutage(OSError):
    """The storage has stopped answering since the data was opened. The images are not corrupt, and a retry may work."""


class WarningLine(str):
    """A log line that `status` and `report` count as a warning."""


def warning(text: object) -> str:
    return WarningLine(f"warning: {text}")


def is_out_of_space(error: BaseException) -> bool:
    """Whether a disk or a quota is full, which neither a retry nor another host would cure."""
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def os_error_behind(error: BaseException) -> OSError | None:
    """The first OSError in the chain of causes. `torch.save` wraps the OSError of a failed write in a RuntimeError."""
    cause: BaseException | None = error
    while cause is not None:
        if isinstance(cause, OSError):
            return cause
        cause = cause.__cause__ or cause.__context__
    return None


def is_out_of_memory(error: BaseException) -> bool:
    """Whether Python or PyTorch ran out of memory, on the host or on a GPU."""
    if isinstance(error, MemoryError):
        return True
    # The class is compared by name, because this module must not import PyTorch.
    if type(error).__name__ == "OutOfMemoryError":
        return True
    # On a CPU, PyTorch raises a plain RuntimeError, with "can't" or "Cannot allocate memory".
    return "t allocate memory" in str(error)
