"""The `data.*` settings with which a command reads scans and slides for a model."""

from dinotrain.config.fields import as_typed, differing
from dinotrain.config.reading import Reading
from dinotrain.config.schema.data import SourceConfig
from dinotrain.config.schema.inference import InferenceSettings
from dinotrain.data.decode import Decoding, read_stored
from dinotrain.data.sources.base import Source
from dinotrain.data.sources.shards import ShardSource
from dinotrain.errors import UnreadableImage
from dinotrain.weights.backbone import open_backbone, resolve_on_main_rank


def data_for(settings: InferenceSettings, reading: Reading) -> SourceConfig:
    """The model's `reading` fills what the user has left out."""
    if not settings.as_trained:
        return settings.data
    return reading.applied_to(settings.data, but=settings.typed_null)


def data_beside(settings: InferenceSettings, first: InferenceSettings) -> SourceConfig:
    """For a model that is compared with `first`'s. One that never saw such files is given the same images as that.

    Every rank calls it.
    """
    readings = []
    for one in (settings, first):
        resolve_on_main_rank(one.model)
        readings.append(open_backbone(one.model, one.network, one.heads).reading)
    return data_for(settings, readings[0].or_else(readings[1]))


def lacks_window(source: Source, reading: Reading, trained: Reading, decoding: Decoding) -> bool:
    """Whether a model that was `trained` through a window would get deep integers that no window is applied to.

    The first image stands for all. A pack of an older release does not say how it read its scans.
    """
    if not trained.windows or None in trained.windows:
        return False
    if reading.windows or isinstance(source, ShardSource):
        return False
    try:
        values = read_stored(source.fetch(0), decoding).values
    except UnreadableImage:
        return False
    return values.dtype.kind in "iu" and values.dtype.itemsize > 1


def taken_words(asked: SourceConfig, in_effect: SourceConfig) -> str:
    return " ".join(f"data.{key}={as_typed(value)}" for key, value in differing(in_effect, asked).items())
