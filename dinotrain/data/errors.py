"""The error for data that can be read in several ways."""

from collections.abc import Sequence
from typing import Any

from dinotrain.errors import UserError


class UnclearData(UserError):
    """Each of `choices` would settle the doubt. It is a value for one `section` of the settings, such as `folder`."""

    def __init__(self, message: str, section: str = "", choices: Sequence[Any] = ()) -> None:
        super().__init__(message)
        self.section = section
        self.choices = choices
