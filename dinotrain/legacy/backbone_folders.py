"""Finds the reader settings for a folder of weights of format 3 or older, whose `backbone.json` has none."""

from pathlib import Path

from dinotrain.config.reading import Reading
from dinotrain.runs.folder import RunFolder
from dinotrain.runs.remote import fetch
from dinotrain.weights.pixels import reading_of_run


def reading_of_enclosing_run(folder: Path) -> Reading:
    """The reader settings of the run whose `backbone/` or snapshot `folder` is. The defaults for any other folder."""
    folder = folder.absolute()
    if folder.name == "backbone":
        run = RunFolder(folder.parent)
    elif folder.parent.name == "snapshots":
        run = RunFolder(folder.parent.parent)
    else:
        return Reading()
    fetch([run.manifest, run.config])
    if not (run.manifest.exists() and run.config.exists()):
        return Reading()
    return reading_of_run(run.stored_config(), run.path)
