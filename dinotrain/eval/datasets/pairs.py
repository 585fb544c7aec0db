"""Images with a mask or a depth map each, as data sets lay them out."""

import io
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from dinotrain.data.augment.crops import as_tensor
from dinotrain.data.decode import Decoding, decode, read_stored
from dinotrain.data.decode.pillow_limits import limits_lifted
from dinotrain.data.file_types import FIRST_SUFFIXES, MissingData, files_below, is_image
from dinotrain.data.reach import read_file
from dinotrain.errors import UnreadableImage, UserError

_IMAGE_FOLDERS = ("images", "imgs", "rgb", "JPEGImages")
_TARGET_FOLDERS = {
    "segmentation": ("annotations", "masks", "labels", "SegmentationClass"),
    "depth": ("depth", "depths", "depth_maps"),
}
_SPLITS = {"train": ("training", "train"), "val": ("validation", "val", "test")}
# Within one folder: NYUv2's rgb_1.jpg and sync_depth_1.png, and 1_colors.png and 1_depth.png.
_MARK = re.compile(r"^(sync_)?(depth|mask)_|_(depth|mask|seg)$")
_IMAGE_MARK = re.compile(r"^rgb_|_(colors|rgb)$")


@dataclass(frozen=True)
class Pair:
    image: Path
    target: Path

    def read(self, decoding: Decoding) -> tuple[Tensor, np.ndarray]:
        """A probe's score must cover the whole set, so a bad file is an error."""
        try:
            image = as_tensor(decode(read_file(str(self.image)), decoding))
        except UnreadableImage as error:
            raise UserError(f"cannot read {self.image}: {error}") from error
        target = self.read_target(decoding.max_pixels)
        if abs(image.shape[1] * target.shape[1] / (image.shape[2] * target.shape[0]) - 1) > 0.05:
            raise UserError(f"{self.target} does not have the shape of {self.image}")
        return image, target

    def read_target(self, max_pixels: int) -> np.ndarray:
        """[H, W]. Of a PNG with a palette, the numbers and not the colours."""
        try:
            data = read_file(str(self.target))
            stored = read_stored(data, Decoding(max_pixels=max_pixels, is_target=True))
        except UnreadableImage as error:
            raise UserError(f"cannot read {self.target}: {error}") from error
        with limits_lifted():
            if stored.suffix in (".png", ".gif", ".bmp") and (image := Image.open(io.BytesIO(data))).mode == "P":
                return np.array(image)
        values = stored.values[..., : stored.channels]
        if stored.suffix == ".jpg" or not np.array_equal(values, np.broadcast_to(values[..., :1], values.shape), True):
            raise UserError(f"{self.target} must be a lossless file with one number for each pixel, not colours")
        return values[..., 0]


def find_pairs(path: str, task: str, split: str) -> list[Pair]:
    """`split` is the setting that gave the path: `train` or `val`."""
    root = Path(path).expanduser().absolute()
    if not root.is_dir():
        raise MissingData(f"{split}={path} {'is not a folder' if root.exists() else 'does not exist'}")
    if folders := next(_parallel_folders(root, task, split), None):
        images, targets = (_by_stem(folder) for folder in folders)
    else:
        images, targets = _side_by_side(root)
    if not images or not targets:
        raise MissingData(
            f"{split}={path} holds no pairs; looked for images/ beside {'/, '.join(_TARGET_FOLDERS[task])}/, and for "
            "files such as rgb_1.jpg with sync_depth_1.png, or 1.jpg with 1.png"
        )
    if lonely := sorted(images.keys() - targets.keys()):
        raise UserError(f"{len(lonely)} images of {split}={path} have no target, such as {images[lonely[0]]}")
    return [Pair(images[stem], targets[stem]) for stem in sorted(images)]


def _parallel_folders(root: Path, task: str, split: str) -> Iterator[tuple[Path, Path]]:
    inner = (root / name / part for name in _IMAGE_FOLDERS for part in (*_SPLITS.get(split, ()), ""))
    for images in (*inner, root):
        places = [place for place, name in enumerate(images.parts) if name in _IMAGE_FOLDERS]
        for name in _TARGET_FOLDERS[task] if places and images.is_dir() else ():
            if (targets := Path(*images.parts[: places[-1]], name, *images.parts[places[-1] + 1 :])).is_dir():
                yield images, targets


def _images_below(folder: Path) -> list[str]:
    """Of two with one stem the later counts, which should be a.jpg and not a.psd."""
    return sorted(filter(is_image, files_below(folder)), key=lambda name: (is_image(name, FIRST_SUFFIXES), name))


def _by_stem(folder: Path) -> dict[str, Path]:
    return {_stem(name): folder / name for name in _images_below(folder)}


def _side_by_side(root: Path) -> tuple[dict[str, Path], dict[str, Path]]:
    names = _images_below(root)
    marked = {name for name in names if _MARK.search(Path(name).stem)}
    marked = marked or {name for name in names if not name.lower().endswith((".jpg", ".jpeg", ".avif"))}
    images, targets = (
        {_stem(name): root / name for name in names if (name in marked) == side} for side in (False, True)
    )
    return images, targets


def _stem(name: str) -> str:
    folder, _, stem = name.rpartition(".")[0].rpartition("/")
    return f"{folder}/{_IMAGE_MARK.sub('', _MARK.sub('', stem))}"


def resize_target(target: Tensor, size: tuple[int, ...]) -> Tensor:
    return torch.nn.functional.interpolate(target[None, None].float(), size, mode="nearest-exact")[0, 0]
