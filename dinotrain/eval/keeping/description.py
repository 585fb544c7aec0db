"""The table of an evaluation's predictions, and what its report shows of them."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from PIL import Image

from dinotrain.utils.files import replacing

PICTURE_SIDE = 160
_EXAMPLES = "examples"


class Example(NamedTuple):
    key: str
    note: str
    pictures: dict[str, Image.Image]  # by caption


@dataclass
class Description:
    header: list[str]
    rows: Iterable[Sequence[object]]
    scores: dict[str, float]  # of the kept head
    mistakes: list[Example]  # the worst first
    typical: list[Example] = field(default_factory=list)
    names: list[str] = field(default_factory=list)  # of the classes or labels
    confusion: list[list[int]] = field(default_factory=list)  # [true class, predicted class, count], without zeros
    label_counts: list[list[int]] = field(default_factory=list)  # for each label: [TP, FN, FP, TN]
    files: list[str] = field(default_factory=list)  # the predicted masks or depths, within the folder

    def summary(self, folder: Path) -> dict[str, Any]:
        """Saves the examples' pictures within `folder`, and returns the entries of its manifest."""
        mistakes = _save_examples(folder, "mistake", self.mistakes)
        typical = _save_examples(folder, "typical", self.typical)
        files = list(self.files)
        for example in mistakes + typical:
            files += example["pictures"].values()
        return {
            "names": self.names,
            "confusion": self.confusion,
            "label_counts": self.label_counts,
            "mistakes": mistakes,
            "typical": typical,
            "files": files,
        }


def _save_examples(folder: Path, kind: str, examples: list[Example]) -> list[dict[str, Any]]:
    entries = []
    for number, example in enumerate(examples, 1):
        files = {caption: f"{_EXAMPLES}/{kind}_{number}_{caption}.png" for caption in example.pictures}
        for caption, picture in example.pictures.items():
            path = folder / files[caption]
            path.parent.mkdir(exist_ok=True)
            with replacing(path) as file:
                picture.save(file, "PNG", compress_level=1)
        entries.append({"key": example.key, "note": example.note, "pictures": files})
    return entries
