"""The names of the files of predictions, and the cells of `predictions.csv`."""

from collections.abc import Sequence

from dinotrain.inference.heads.image_level import ImageHead, Output
from dinotrain.utils.spreadsheets import name_cell

TABLE = "predictions.csv"


def answer_header(head: ImageHead) -> list[str]:
    """A target that is itself called `key` must not hide the images' keys."""
    return ["key", *("predicted_key" if name == "key" else name for name in head.columns)]


def answer_cells(head: ImageHead, answers: Sequence[float]) -> list[str | float]:
    """Turns one row of `head.answers` into the cells below `head.columns`."""
    if head.output != Output.CLASSES:
        return list(answers)
    position, probability = answers
    return [name_cell(head.names[int(position)]), round(probability, 6)]
