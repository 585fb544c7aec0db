"""A case for each command."""

from benchmarks.commands import plain
from benchmarks.commands.case import Case
from benchmarks.commands.inputs import make_images

CASES = [Case("stats", 100, "images", make_images, "stats data.path={inputs}/images", plain.stats, "Pillow, NumPy")]
