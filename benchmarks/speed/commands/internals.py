"""The private parts of dinotrain that some cases call, because no public function only reads images or composes YAML.

`--code` may name a checkout in which they have their former modules. All other cases use only public names.
"""

import functools
import importlib
from pathlib import Path
from typing import Any

_FORMER_MODULES = {
    "config.composition": "config.compose",
    "config.schema.data": "config.data",
    "data.decode.pixels": "data.decode",
    "data.read_ahead": "data.reading",
    "data.sources.opening": "data.sources",
}


@functools.cache
def private_module(name: str) -> Any:
    """Import `dinotrain.<name>` from the timed checkout, or the module that had its role there."""
    import dinotrain

    has_former_layout = (Path(dinotrain.__file__).parent / "config/schema.py").exists()
    if has_former_layout:
        name = _FORMER_MODULES.get(name, name)
    return importlib.import_module(f"dinotrain.{name}")
