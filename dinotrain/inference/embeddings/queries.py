"""Gives queries the model, the view and the reader settings of a pool of stored features, or refuses them."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from dinotrain.config.fields import format_value
from dinotrain.config.reading import Reading
from dinotrain.config.schema.data import SourceConfig
from dinotrain.config.schema.inference import InferenceSettings
from dinotrain.data.formats.tiles import USUAL_SIZE
from dinotrain.data.sources.base import Source
from dinotrain.data.sources.unwrapping import reading_of
from dinotrain.distributed.calls import on_main_rank_patiently
from dinotrain.errors import UserError
from dinotrain.inference.embeddings.finished import FinishedFeatures
from dinotrain.inference.embeddings.origin import HOW_TO_RECORD, recorded_reading, recorded_settings
from dinotrain.inference.features import Inference, has_other_checksum, inference, say
from dinotrain.inference.reader_settings import inherited_overrides, lacks_window
from dinotrain.weights.stored_backbone import StoredBackbone


@contextmanager
def open_queries(settings: InferenceSettings, pool: FinishedFeatures) -> Iterator[tuple[Inference, Source]]:
    """Loads the model and opens `data.path`, so that their features can be compared with those of `pool`.

    Like `inference`, this fills `settings.data` in place.
    """

    def pool_size(stored: StoredBackbone) -> int:
        """A model that cannot take the pool's size is another model, as `_check_model` will say."""
        size = pool.manifest["image_size"]
        spec = stored.spec
        if size < spec.least_side or (spec.embeds_patches and size % spec.patch_size):
            return stored.image_size
        return size

    data = _data_settings_for_pool(settings, pool)
    inherited = inherited_overrides(settings.data, data)
    settings.data = data
    with inference(settings, pool_size) as run:
        # An export may round the crop's side otherwise than the model that it was made from.
        run.viewing = replace(run.viewing, rounds_down=pool.manifest.get("crop_rounds_down", run.viewing.rounds_down))
        _check_model(run, pool)
        try:
            queries = run.open(data.path, "data.path")
        except UserError as error:
            if "data.tiles" in str(error) and "data.tiles" in inherited:
                error.args = (f"{error}. {pool.given} gave {inherited}",)
            raise
        _check_reading(run, queries, pool)
        if inherited and reading_of(queries) != Reading():
            say(f"as in {pool.given}: {inherited}")
        yield run, queries


def _data_settings_for_pool(settings: InferenceSettings, pool: FinishedFeatures) -> SourceConfig:
    """Fills the window, plane, scale and tile size that the user has left out with those of the pool."""
    reading = recorded_reading(pool) or Reading()
    data = reading.applied_to(settings.data, but=settings.given_as_null)
    if reading.windows and data.scans.plane is None:
        data.scans.plane = recorded_settings(pool).scans.plane
    return data


def _check_model(run: Inference, pool: FinishedFeatures) -> None:
    manifest = pool.manifest
    if has_other_checksum(manifest, on_main_rank_patiently(lambda: run.stored.checksum)):
        raise _other_model(pool)
    if run.identity() == manifest["weights"]:
        return

    # The digest covers both the weights and the view. With the pool's view, it shows which of the two differs.
    viewing = replace(
        run.viewing,
        size=manifest["image_size"],
        share=manifest.get("crop_share", run.viewing.share),
        max_pixels=manifest.get("max_pixels", run.viewing.max_pixels),
    )
    settings = replace(run.settings, as_trained=manifest.get("as_trained", run.settings.as_trained))
    as_pool = replace(run, viewing=viewing, settings=settings)
    if as_pool.identity() == manifest["weights"]:
        given = _view_overrides(run)
        needed = " ".join(override for override in _view_overrides(as_pool) if override not in given)
        raise UserError(f"{pool.given} was embedded with {needed}; give the same for the queries")
    raise _other_model(pool)


def _other_model(pool: FinishedFeatures) -> UserError:
    manifest = pool.manifest
    what = "another model"
    if "crop_share" not in manifest:  # An older release did not record these settings.
        what += ", crop_share, as_trained or data.max_pixels"
    origin = f"model={manifest['model']} network={manifest.get('network')}"
    if manifest.get("step") is not None:
        origin += f", at step {manifest['step']}"
    return UserError(f"{pool.given} holds features of {what} ({origin}); give that one, or embed the pool again")


def _view_overrides(run: Inference) -> list[str]:
    values = {
        "image_size": run.viewing.size,
        "crop_share": run.viewing.share,
        "data.max_pixels": run.viewing.max_pixels,
        "as_trained": run.settings.as_trained,
    }
    return [f"{key}={format_value(value)}" for key, value in values.items()]


def _check_reading(run: Inference, queries: Source, pool: FinishedFeatures) -> None:
    reading = reading_of(queries)
    pool_reading = recorded_reading(pool)
    if pool_reading is None:
        if reading != Reading():
            raise UserError(
                f"{pool.given} is from an older dinotrain, and does not say at which window or scale scans and slides "
                f"must be read. {HOW_TO_RECORD}"
            )
        return

    if difference := _reading_difference(pool_reading, reading):
        raise UserError(f"{pool.given} was read with {difference}; read the queries as the pool was")
    if lacks_window(queries, reading, pool_reading, run.viewing.decoding()):
        raise UserError(
            f"{pool.given} was read with {pool_reading.as_overrides()[0]}, which applies only to DICOM and NIfTI, and "
            "the queries hold integers of more than 8 bits. Store them through that window, in 8 bits or as floats "
            "from 0 to 1"
        )


def _reading_difference(pool: Reading, queries: Reading) -> str | None:
    """Compares only the kinds of file that both have. Scales that `Reading.joined` merges count as the same."""
    pool_scales = Reading.joined([Reading(microns=pool.scales())])
    all_scales = Reading.joined([pool_scales, Reading(microns=queries.scales())])
    if pool_scales.microns and all_scales != pool_scales:
        return _contrast("data.tiles.microns", pool.scales(), queries.scales())

    if pool.windows and any(window not in pool.windows for window in queries.windows):
        return _contrast("data.scans.window", pool.windows, queries.windows)

    pool_sizes = [size or USUAL_SIZE for size in pool.tile_sizes]
    query_sizes = [size or USUAL_SIZE for size in queries.tile_sizes]
    if pool_sizes and not set(query_sizes) <= set(pool_sizes):
        return _contrast("data.tiles.size", pool_sizes, query_sizes)
    return None


def _contrast(key: str, of_pool: Sequence[object], of_queries: Sequence[object]) -> str:
    pool_text = " or ".join(map(format_value, of_pool))
    query_text = " or ".join(map(format_value, of_queries))
    return f"{key}={pool_text}, and the queries with {query_text}"
