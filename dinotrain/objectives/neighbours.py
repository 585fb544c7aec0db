"""The neighbour loss, which adapts pretrained weights without labels and without heads.

A memory holds one CLS feature for each image. At first these are the features that the starting weights give for the
plain test view, which may be larger than the crops. Every crop of an image must then pick, among all images in the
memory, the image's nearest neighbours.
Afterwards the image's row moves towards the features of its crops, so the neighbours improve with the backbone.

The targets are therefore meaningful from the first step, which those of a new head are not.

Shapes: K rows in the memory, D feature width, B images in a micro-batch, V crops of each image.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from dinotrain.config.schema.objective import NeighboursConfig
from dinotrain.distributed.collectives import all_gather

STAMP_BYTES = 32
_NO_IMAGE = torch.iinfo(torch.long).max
# A small set has few images of each kind. An image therefore gets at most one neighbour for so many rows.
_ROWS_PER_NEIGHBOUR = 50


class Memory:
    """Every rank holds all rows. A row of zeros is unused, or belongs to an unreadable image."""

    def __init__(self, settings: NeighboursConfig, dim: int, device: torch.device) -> None:
        self.settings = settings
        self.features = torch.zeros(settings.memory_size, dim, device=device)  # [K, D]
        self.stamp = torch.zeros(STAMP_BYTES, device=device)  # a hash that says whose features these are
        self._indices = torch.full([settings.memory_size], _NO_IMAGE, device=device)  # of each row's image, ascending
        self._neighbour_count = 1
        self._pending: list[tuple[Tensor, Tensor]] = []  # for each micro-batch: its indices [B] and features [B, D]

    def tensors(self) -> dict[str, Tensor]:
        """What a checkpoint holds. The indices follow from the step."""
        return {"features": self.features, "stamp": self.stamp}

    def assign_rows(self, indices: Tensor) -> None:
        """Give the first rows to the images with these ascending `indices`. `features` must be filled by now."""
        self._indices.fill_(_NO_IMAGE)
        self._indices[: len(indices)] = indices
        used_rows = int(self._is_used().sum())
        self._neighbour_count = max(min(self.settings.count, used_rows // _ROWS_PER_NEIGHBOUR), 1)

    def features_of(self, indices: Tensor) -> Tensor:
        """The rows [B, D] of these images. An image that has none gets the memory's mean."""
        rows, has_row = self._find_rows(indices)
        return self.features[rows].where(has_row[:, None], self._mean())

    def loss(self, cls: Tensor, indices: Tensor) -> Tensor:
        """The cross-entropy of the crops' features `cls` [V * B, D], whose images have `indices` [B].

        It also notes the features for `update`.
        """
        rows, has_row = self._find_rows(indices)
        is_unused = ~self._is_used()
        memory_mean = self._mean()
        keys = F.normalize(self.features - memory_mean, dim=1)
        similarities = (keys[rows] @ keys.T).masked_fill(is_unused, -torch.inf)
        neighbours = similarities.topk(self._neighbour_count).indices  # [B, count]; the nearest is the image itself

        by_view = cls.float().unflatten(0, (-1, len(indices)))
        logits = F.normalize(by_view, dim=2) @ keys.T / self.settings.temperature  # [V, B, K]
        log_probabilities = logits.masked_fill(is_unused, -torch.inf).log_softmax(2)
        image_losses = -log_probabilities.take_along_dim(neighbours[None], dim=2).mean((0, 2))

        # Cropping and learning shift all features alike. That shift would set the updated rows apart, so it goes.
        features = by_view.detach().mean(0)
        self._pending.append((indices, features - features.mean(0) + memory_mean))
        return image_losses.where(has_row, 0).mean()

    def update(self, was_applied: Tensor) -> None:
        """Move the rows of the step's images towards their crops' features, unless the step was skipped."""
        indices = all_gather(torch.cat([indices for indices, _ in self._pending]))
        features = all_gather(torch.cat([features for _, features in self._pending]))
        self._pending = []
        rows, has_row = self._find_rows(indices)

        # A batch may hold an image twice. All copies then write the same mean, so their order does not matter.
        is_same_image = (indices[:, None] == indices).float()
        features = is_same_image @ features / is_same_image.sum(1, keepdim=True)
        moved = self.features[rows].lerp(features, 1 - self.settings.momentum)

        # Whatever must not be written goes to a spare row.
        spare_row = len(self.features)
        updated = F.pad(self.features, (0, 0, 0, 1))
        updated[rows.where(has_row & was_applied, spare_row)] = moved
        self.features.copy_(updated[:spare_row])

    def _find_rows(self, indices: Tensor) -> tuple[Tensor, Tensor]:
        """Each image's row, and whether it has one. The replacement sample for an unreadable image may have none."""
        rows = torch.searchsorted(self._indices, indices).clamp_max(len(self._indices) - 1)
        return rows, (self._indices[rows] == indices) & self.features[rows].any(1)

    def _is_used(self) -> Tensor:
        return self.features.any(1)

    def _mean(self) -> Tensor:
        return self.features.sum(0) / self._is_used().sum().clamp_min(1)
