"""What a source holds, in forms that tests can compare."""

import numpy as np

from dinotrain.data.decode.images import decode, read_stored
from dinotrain.data.decode.pixels import Decoding


def contents(source, channels=3):
    """Each image's key, class and pixels."""
    classes = [*source.classes, None]
    images = ((index, decode(source.fetch(index), Decoding(channels))) for index in range(len(source)))
    return [(source.key(index), classes[source.label(index)], pixels) for index, pixels in images]


def pixels(source):
    return np.stack([read_stored(source.fetch(index), Decoding()).values for index in range(len(source))])


def classes(source):
    return [[*source.classes, None][label] for label in source.labels(range(len(source)))]
