"""What all heads have in common."""

from typing import Any, ClassVar

from torch import nn


class Head(nn.Module):
    """A trained head. Its constructor takes the tensors of its `state_dict` and its `options`, as keywords."""

    KIND: ClassVar[str]  # its name in `head.json`

    def options(self) -> dict[str, Any]:
        """Returns the constructor's arguments that are no tensors."""
        raise NotImplementedError
