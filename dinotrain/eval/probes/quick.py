"""A segmentation probe that is quick enough for a run: ridge regression from each patch to its pixels' classes."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from dinotrain.config.schema.data import SourceConfig
from dinotrain.config.schema.training import Config
from dinotrain.data.augment.crops import centre_view, stack_crops
from dinotrain.data.loader import Workers, prefetch
from dinotrain.data.together import read_together
from dinotrain.data.transfer import to_device
from dinotrain.distributed.collectives import all_reduce_sum
from dinotrain.distributed.ranks import World
from dinotrain.errors import UserError
from dinotrain.eval.probes.dense import NOTHING, class_ious, class_numbering, confusion_matrix
from dinotrain.eval.probes.mask_values import MaskValues
from dinotrain.eval.probes.pair_groups import as_images
from dinotrain.eval.probes.pairs import Pair, find_pairs, resize_target
from dinotrain.inference.views import Viewing
from dinotrain.models.network import Network

_MOST_IMAGES, _SCORED_SHARE, _RIDGE = 1000, 0.25, 1e-3


@dataclass(frozen=True)
class QuickProbe:
    fitted: list[Pair]
    scored: list[Pair]
    classes: list[float]  # their values in the masks

    @classmethod
    def of(cls, path: str, config: Config) -> "QuickProbe":
        found = find_pairs(path, "segmentation", "eval.dense")
        if len(found) < 2:
            raise UserError(f"eval.dense={path} needs at least two images with masks")
        grouping = SourceConfig(group="image" if config.data.group == "image" else None)  # the rest is for data.path
        images = as_images(found, grouping, "eval.dense", for_holdout=True)[:_MOST_IMAGES]
        in_masks = MaskValues.total(
            MaskValues.of(found[index].read_target(config.data.max_pixels)) for index in images.indices
        )
        classes = in_masks.classes(config.eval.ignore, found[images.indices[0]].target, "eval.ignore")
        fitted, scored = images.hold_out(max(int(_SCORED_SHARE * len(images)), 1), config.data)
        return cls([found[index] for index in fitted.indices], [found[index] for index in scored.indices], classes)

    def score(self, config: Config, network: Network, world: World, device: torch.device, workers: Workers) -> float:
        """mIoU in percent, at the size of a global crop. Every rank must call it."""
        classes, prepare = self.classes, class_numbering(self.classes)
        viewing, size = Viewing.of_run(config), 2 * config.batch.micro
        side, grid = viewing.size, viewing.size // config.model.patch_size

        def passes(pairs: list[Pair]) -> Iterator[tuple[Tensor, Tensor]]:
            """Padded, so that all ranks make as many. Yields [images, P, D + 1] and the masks."""

            def read(start: int) -> tuple[Tensor, Tensor]:
                views = [torch.zeros(config.model.channels, side, side, dtype=torch.uint8)] * size
                masks = torch.full((size, side, side), NOTHING)
                for row, pair in enumerate(pairs[start : start + size]):
                    image, values = pair.read(viewing.decoding())
                    short, target = min(values.shape), prepare(values)
                    top, left = ((length - short) // 2 for length in values.shape)
                    views[row] = centre_view(image, side, 1)
                    masks[row] = resize_target(target[top : top + short, left : left + short], (side, side))
                return stack_crops(views), masks

            rounds = -(-len(pairs) // (size * world.size))
            starts = range(world.rank * size, rounds * size * world.size, size * world.size)
            for pixels, masks in read_together(prefetch(read, starts, workers)):
                patches = network.features(viewing.on_device(pixels, device)).patches
                yield F.pad(patches.double(), (0, 1), value=1), to_device(masks, device)

        width = config.model.dim + 1
        sums = torch.zeros(width, width + len(classes), dtype=torch.float64, device=device)
        for patches, masks in passes(self.fitted):
            cells = masks.unflatten(1, (grid, -1)).unflatten(3, (grid, -1)).transpose(2, 3).reshape(size * grid**2, -1)
            counts = patches.new_zeros(len(cells), 1 + len(classes)).scatter_add_(
                1, cells + 1, torch.ones_like(cells).double()
            )
            rows, shares = patches.flatten(0, 1), counts[:, 1:] / cells.shape[1]
            sums += rows.T @ torch.cat([rows * shares.sum(1, keepdim=True), shares], 1)
        squares, products = all_reduce_sum(sums).split([width, len(classes)], 1)
        weights = torch.linalg.solve(
            squares + (_RIDGE * squares.diag().mean() + 1e-9) * torch.eye(width, device=device), products
        )
        confusion = torch.zeros(len(classes), len(classes), dtype=torch.long, device=device)
        for patches, masks in passes(self.scored):
            for own, mask in zip(patches @ weights, masks, strict=True):
                scores = F.interpolate(own.T.reshape(1, -1, grid, grid).float(), side, mode="bilinear")
                confusion += confusion_matrix(mask, scores[0].argmax(0), len(classes))
        return 100 * float(class_ious(all_reduce_sum(confusion)).nanmean().nan_to_num())
