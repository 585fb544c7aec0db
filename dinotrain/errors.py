import errno


class UserError(Exception):
    """A problem that the user can fix. The command line prints it as one line, without a traceback."""


class UnreadableImage(Exception):
    """One image is bad, and the others may be used without it."""


class WarningLine(str):
    """A line for the log that `status` and `report` count as a warning."""


def warning(text: object) -> str:
    return WarningLine(f"warning: {text}")


class DataOutage(OSError):
    """Data that was there when it was opened cannot be reached. No image is to blame, and trying again may help."""


def is_out_of_space(error: BaseException) -> bool:
    """Neither another attempt nor another host would cure it."""
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def os_error_behind(error: BaseException) -> OSError | None:
    """`torch.save` reports a failed write as a RuntimeError, while it handles the OSError."""
    link: BaseException | None = error
    while link is not None:
        if isinstance(link, OSError):
            return link
        link = link.__cause__ or link.__context__
    return None


def is_out_of_memory(error: BaseException) -> bool:
    """On a CPU, PyTorch raises a plain RuntimeError. This module must not import it."""
    return (
        isinstance(error, MemoryError)
        or type(error).__name__ == "OutOfMemoryError"
        or "t allocate memory" in str(error)
    )
