"""Records in a folder of features where its images are and how they were read, and opens those images again."""

from dataclasses import asdict
from typing import Any

from dinotrain.config.fields import from_dict
from dinotrain.config.reading import Reading
from dinotrain.config.schema.data import READING, SourceConfig
from dinotrain.data.errors import MissingData
from dinotrain.data.sources.base import Source
from dinotrain.data.sources.opening import open_source
from dinotrain.data.sources.path_lists import is_path_list
from dinotrain.data.sources.selection_folder import portable_path
from dinotrain.data.sources.unwrapping import reading_of
from dinotrain.distributed.calls import on_main_rank_patiently
from dinotrain.errors import UserError
from dinotrain.inference.embeddings.finished import FinishedFeatures
from dinotrain.inference.features import Inference
from dinotrain.legacy.first_release import as_known
from dinotrain.utils.url_secrets import split_secret

HOW_TO_RECORD = "Run the same `dinotrain embed` again, which adds that and keeps the features"


def describe_origin(run: Inference, source: Source) -> dict[str, Any]:
    """Returns the manifest's entries for `source`, which is what `data.path` opens."""
    data = run.settings.data
    path, _ = split_secret(data.path or "")
    return {
        "crop_share": run.viewing.share,
        "crop_rounds_down": run.viewing.rounds_down,
        "max_pixels": run.viewing.max_pixels,
        "as_trained": run.settings.as_trained,
        "source": path if is_path_list(path) else portable_path(path),
        "reading": {section: asdict(getattr(data, section)) for section in READING},
        "windows_and_scales": asdict(reading_of(source)),
    }


def recorded_reading(features: FinishedFeatures) -> Reading | None:
    """Returns the windows and scales of the embedded images, or None if an older release wrote the folder."""
    if "windows_and_scales" not in features.manifest:
        return None
    return Reading(**features.manifest["windows_and_scales"])


def recorded_settings(features: FinishedFeatures) -> SourceConfig:
    """Returns the reader settings that `embed` had. For a folder of an older release they are the defaults."""
    return from_dict(SourceConfig, features.manifest.get("reading", {}))


def reopen_images(run: Inference, features: FinishedFeatures) -> Source:
    """Opens the source that was embedded, and refuses another list of images. Every rank must call this."""
    if "source" not in features.manifest:
        raise UserError(f"{features.given} is from an older dinotrain, and does not name its images. {HOW_TO_RECORD}")
    path = features.manifest["source"]
    if is_path_list(path):
        raise UserError(
            f"{features.given} was made from a list of paths in Python, which is not stored. To draw its images, "
            "embed a folder or a file that lists them"
        )
    settings = recorded_settings(features)
    settings.cache_gib = run.settings.data.cache_gib

    def is_embedded(source: Source) -> bool:
        return source.fingerprint == features.manifest["identity"]["images"]

    def open_embedded() -> Source:
        try:
            source = open_source(path, "data.path", settings, plugins=run.settings, is_known=is_embedded)
        except MissingData as error:
            raise UserError(
                f"{features.given} was made from images that are gone: {error}. If they have moved, run the same "
                "`dinotrain embed` with their new data.path, which keeps the features"
            ) from error
        except UserError as error:
            raise UserError(f"{features.given} was made from images that cannot be opened: {error}") from error
        source = as_known(source, is_embedded)
        if not is_embedded(source):
            raise UserError(
                f"{features.given} was made from {path}, which holds other images now; restore them, or embed them "
                "into a new folder"
            )
        return source

    return on_main_rank_patiently(open_embedded)
