"""What `predict` computes for each batch of a shard."""

from typing import NamedTuple

import torch
from torch import Tensor

from dinotrain.data.sources.base import Source
from dinotrain.inference.embeddings.folder import Embeddings
from dinotrain.inference.embeddings.writing import ShardJob
from dinotrain.inference.features import Inference
from dinotrain.inference.heads.dense import DenseHead
from dinotrain.inference.heads.image_level import ImageHead
from dinotrain.inference.pipeline import overlapped
from dinotrain.inference.predictions.pixel_files import PixelFiles
from dinotrain.inference.views import ReadImages, Views
from dinotrain.inference.whole_images import patch_outputs, whole_view

ANSWERS = "answers"  # the kind of a shard's file that holds the head's answers


class ImageLevelJob(ShardJob[Views]):
    """Stores each image's answers. With `keeps_features`, it also stores the head's input, for pooling."""

    description = "predicting"

    def __init__(self, run: Inference, source: Source, head: ImageHead, keeps_features: bool) -> None:
        super().__init__(run, source)
        self._head = head
        self._keeps_features = keeps_features

    def read(self, indices: range) -> Views:
        return self.run.viewing.read(self.source, indices)

    def compute(self, indices: range, images: Views) -> dict[str, Tensor]:
        features = self.run.encode(lambda views: self._head.features(self.run.backbone, views), images.pixels)
        return {ANSWERS: self._head.answers(features), "cls": features if self._keeps_features else features[:, :0]}


class _WholeImage(NamedTuple):
    view: Tensor
    own_size: tuple[int, int]


class DenseJob(ShardJob[ReadImages[_WholeImage]]):
    """Writes a file for each image. A shard only records which images are done."""

    description = "predicting"
    compiles = False

    def __init__(self, run: Inference, source: Source, head: DenseHead, files: PixelFiles) -> None:
        super().__init__(run, source)
        self._head = head
        self._files = files

    def read(self, indices: range) -> ReadImages[_WholeImage]:
        def prepare(image: Tensor, own_size: tuple[int, int]) -> _WholeImage:
            return _WholeImage(whole_view(self.run, image), own_size)

        return self.run.viewing.read_images(self.source, indices, prepare)

    def compute(self, indices: range, images: ReadImages[_WholeImage]) -> dict[str, Tensor]:
        readable = {index: image for index, image in zip(indices, images.prepared, strict=True) if image}
        for index in set(indices).difference(readable):  # It may have been readable in an earlier run.
            self._files.path(index, self.source.key(index)).unlink(missing_ok=True)
        all_outputs = patch_outputs(self.run, self._head, [image.view for image in readable.values()])
        outputs = dict(zip(readable, all_outputs, strict=True))

        def merge(index: int) -> Tensor:
            view, own_size = readable[index]
            return self._head.merge(outputs[index], view.shape[1:], own_size)

        for index, prediction in overlapped(merge, readable, self.run.device):
            self._files.write(index, self.source.key(index), prediction)
        return {"cls": torch.empty(len(indices), 0, device=self.run.device)}

    def finish_shard(self) -> None:
        self._files.wait()

    def is_intact(self, embeddings: Embeddings, shard: int) -> bool:
        indices = embeddings.read("index", shard).tolist()
        return all(self._files.path(index, self.source.key(index)).exists() for index in indices)
