"""Generates JPEGs for the measurements to which the user gives no data."""

from pathlib import Path

import numpy as np
from PIL import Image

WIDTH, HEIGHT = 500, 375  # a typical ImageNet photograph


def write_generated_jpegs(folder: Path, count: int = 64) -> Path:
    """Noise with a photograph's 1/f spectrum, so that its files are as large, and as slow to decode."""
    rng = np.random.default_rng(0)
    frequencies = np.hypot(np.fft.fftfreq(HEIGHT)[:, None], np.fft.rfftfreq(WIDTH)) + 0.005
    folder.mkdir(parents=True, exist_ok=True)
    for number in range(count):
        planes = np.fft.irfft2(np.fft.rfft2(rng.normal(size=(4, HEIGHT, WIDTH))) / frequencies)
        pixels = np.moveaxis(planes[0] + 0.3 * planes[1:], 0, -1)
        pixels = np.clip(128 + 45 * pixels / pixels.std(), 0, 255).astype(np.uint8)
        Image.fromarray(pixels).save(folder / f"{number:03d}.jpg", quality=90)
    return folder
