"""Errors that opening a data source can raise."""

from collections.abc import Sequence
from typing import Any

from dinotrain.errors import UserError


class MissingData(UserError):
    """A path leads to no data. This is a mistake if the job is new, and an outage if it has read the data before."""


class UnclearData(UserError):
    """The data can be read in several ways, and the user must choose.

    Each of `choices` is a value for the settings' `section`, such as `folder`, that would remove the ambiguity.
    """

    def __init__(self, message: str, section: str = "", choices: Sequence[Any] = ()) -> None:
        super().__init__(message)
        self.section = section
        self.choices = choices
