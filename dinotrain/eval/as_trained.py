"""The `data.*` settings with which a command reads scans and slides for a model."""

from dinotrain.config.data import SourceConfig
from dinotrain.config.fields import as_typed, differing
from dinotrain.config.inference import InferenceSettings
from dinotrain.config.reading import Reading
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


def taken_words(asked: SourceConfig, in_effect: SourceConfig) -> str:
    return " ".join(f"data.{key}={as_typed(value)}" for key, value in differing(in_effect, asked).items())
