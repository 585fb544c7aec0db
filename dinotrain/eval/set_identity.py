"""The identity of the images that an evaluation learns from or scores."""

import numpy as np

from dinotrain.config.schema.inference import EvalSettings
from dinotrain.data.identity.files import digest_files
from dinotrain.data.identity.record import Identity, digest_values, first_of_group, identify
from dinotrain.eval.datasets.labelled import LabelledImages
from dinotrain.eval.datasets.pairs import Pair


def identify_set(images: LabelledImages | list[Pair], settings: EvalSettings) -> Identity:
    if not isinstance(images, LabelledImages):
        files = (str(file) for pair in images for file in (pair.image, pair.target))
        return Identity(digest_values(len(images)), [digest_files(files)])

    source = images.source
    columns = {}
    if settings.targets:
        columns[", ".join(settings.targets)] = digest_values(images.indices, images.labels)
    else:
        columns["label"] = digest_values(source.classes, images.indices, images.labels.astype(np.int64))
    columns["group"] = digest_values(first_of_group(images.group_codes()))
    if settings.pool:
        columns[f"pool={settings.pool}"] = digest_values(first_of_group(source.column(settings.pool).codes))
    return identify(source).with_columns(columns)
