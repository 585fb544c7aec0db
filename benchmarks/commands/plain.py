"""The plainest programs that do the commands' jobs."""

from benchmarks.commands.case import Workload


def stats(workload: Workload) -> None:
    import numpy as np
    from PIL import Image

    means, squares = [], []
    for path in workload.inputs.glob("images/*/*.jpg"):
        pixels = np.asarray(Image.open(path).convert("RGB")) / 255
        means.append(pixels.mean((0, 1)))
        squares.append(np.square(pixels).mean((0, 1)))
    mean = np.mean(means, 0)
    print(mean, np.sqrt(np.mean(squares, 0) - mean**2))
