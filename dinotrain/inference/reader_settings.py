"""Chooses the `data.*` settings that read scans and slides in the way that a model's training did."""

from dinotrain.config.fields import differing, format_value
from dinotrain.config.reading import Reading
from dinotrain.config.schema.data import SourceConfig
from dinotrain.config.schema.inference import InferenceSettings
from dinotrain.data.decode.images import read_stored
from dinotrain.data.decode.pixels import Decoding
from dinotrain.data.sources.base import Source
from dinotrain.data.sources.shards import ShardSource
from dinotrain.errors import UnreadableImage
from dinotrain.weights.backbone import open_backbone, resolve_on_main_rank


def data_settings_for_model(settings: InferenceSettings, model_reading: Reading) -> SourceConfig:
    """Fills the `data.*` settings that the user has left out with those of the model's training."""
    if not settings.as_trained:
        return settings.data
    return model_reading.applied_to(settings.data, but=settings.given_as_null)


def data_settings_for_comparison(settings: InferenceSettings, reference: InferenceSettings) -> SourceConfig:
    """Returns the `data.*` settings for a model that is compared with the model of `reference`.

    A model that was never trained on scans or slides gets the same images as the reference. Every rank must call this.
    """
    model_reading = _training_reading(settings)
    reference_reading = _training_reading(reference)
    return data_settings_for_model(settings, model_reading.or_else(reference_reading))


def _training_reading(settings: InferenceSettings) -> Reading:
    resolve_on_main_rank(settings.model)
    return open_backbone(settings.model, settings.network, settings.heads).reading


def lacks_window(source: Source, source_reading: Reading, model_reading: Reading, decoding: Decoding) -> bool:
    """Whether a model that was trained with an intensity window would get raw integers of more than 8 bits.

    Only the first image is checked. Packs are not checked, because those of older releases do not record a window.
    """
    if not model_reading.windows or None in model_reading.windows:
        return False
    if source_reading.windows or isinstance(source, ShardSource):
        return False
    try:
        values = read_stored(source.fetch(0), decoding).values
    except UnreadableImage:
        return False
    return values.dtype.kind in "iu" and values.dtype.itemsize > 1


def inherited_overrides(requested: SourceConfig, in_effect: SourceConfig) -> str:
    """Spells the settings that came from the model's training as command-line overrides."""
    inherited = differing(in_effect, requested)
    return " ".join(f"data.{key}={format_value(value)}" for key, value in inherited.items())
