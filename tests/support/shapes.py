"""A small segmentation and depth set. Colours are random, so only a shape's texture tells its class and distance.

python -m tests.support.shapes OUT [IMAGES] [SIDE]
"""

import sys
from pathlib import Path

import numpy as np
from PIL import Image

METRES = np.array([8.0, 1.0, 2.5, 5.0])


def draw_shapes(root, count, side=112, seed=0):
    rng, (rows, columns) = np.random.default_rng(seed), np.mgrid[:side, :side]
    for folder in ("images", "masks", "depth"):
        (root / folder).mkdir(parents=True)
    for number in range(count):
        pixels, mask = np.zeros((side, side, 3)) + rng.uniform(60, 200, 3), np.zeros((side, side), np.uint8)
        for kind in rng.permutation([1, 2, 3]):
            (y, x), radius, angle = (
                rng.uniform(0.15, 0.85, 2) * side,
                rng.uniform(0.2, 0.3) * side,
                rng.uniform(0, np.pi),
            )
            along, across = (np.cos(turn) * rows + np.sin(turn) * columns for turn in (angle, angle + np.pi / 2))
            wave = 2 * np.pi / rng.uniform(7, 11)
            texture = [np.sin(wave * along), np.sin(wave * along) * np.sin(wave * across), rng.normal(size=mask.shape)][
                kind - 1
            ]
            inside = np.hypot(rows - y, columns - x) < radius
            pixels[inside], mask[inside] = (rng.uniform(60, 200, 3) + 50 * np.sign(texture)[..., None])[inside], kind
        Image.fromarray(pixels.astype(np.uint8)).save(root / f"images/{number}.png")
        Image.fromarray(mask).save(root / f"masks/{number}.png")
        Image.fromarray((1000 * METRES[mask]).astype(np.uint16)).save(root / f"depth/{number}.png")
    return root


if __name__ == "__main__":
    draw_shapes(Path(sys.argv[1]), *map(int, sys.argv[2:] or [48]))
