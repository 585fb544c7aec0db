"""Tiles of scikit-image's photographs, with planted copies: python -m tests.support.copies OUT [SIDE]"""

import sys
from pathlib import Path

import numpy as np
import skimage.data
from PIL import Image, ImageEnhance

KINDS = {
    "stretched": lambda tile: tile.resize((tile.width, tile.height * 2 // 3), Image.Resampling.BICUBIC),
    "tilted": lambda tile: tile.rotate(8, Image.Resampling.BICUBIC),
    "turned": lambda tile: tile.rotate(90),
    "brightened": lambda tile: ImageEnhance.Brightness(tile).enhance(1.25),
    "recompressed": lambda tile: tile,
    "flipped": lambda tile: tile.transpose(Image.Transpose.FLIP_LEFT_RIGHT),
}


def photographs():
    plain = (getattr(skimage.data, name)() for name in ("astronaut", "chelsea", "coffee", "rocket", "camera", "coins"))
    return [Image.fromarray(pixels).convert("RGB") for pixels in (*plain, skimage.data.stereo_motorcycle()[0])]


def plant_copies(folder, side=150):
    """Each tile gets copies of two kinds, which are `<tile>-<kind>.jpg`. Returns the number of tiles."""
    folder.mkdir()
    tiles = [
        photo.crop((left, top, left + side, top + side))
        for photo in photographs()
        for top in range(0, photo.height - side + 1, side)
        for left in range(0, photo.width - side + 1, side)
    ]
    tiles = [tile for tile in tiles if np.asarray(tile.convert("L")).std() > 12]  # bare sky has nothing to tell it by
    for number, tile in enumerate(tiles):
        tile.save(folder / f"{number:03d}.png")
        for kind in list(KINDS)[number % 3 :: 3]:
            KINDS[kind](tile).save(folder / f"{number:03d}-{kind}.jpg", quality=30 if kind == "recompressed" else 90)
    return len(tiles)


if __name__ == "__main__":
    print(plant_copies(Path(sys.argv[1]), *map(int, sys.argv[2:])), "tiles")
