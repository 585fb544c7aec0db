"""ConvNeXt and ResNet. Their CLS feature is the mean of the last map, and their patches are its cells."""

import itertools
from abc import abstractmethod
from collections.abc import Iterable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dinotrain.config.network import BackboneSpec
from dinotrain.kernels.batch_norm import SyncedBatchNorm
from dinotrain.models.backbone import Backbone, Features
from dinotrain.models.noise import Noise
from dinotrain.models.resize import resize


class Convolutional(Backbone):
    norm: nn.Module

    @abstractmethod
    def feature_map(self, images: Tensor, scales: Tensor | None) -> Tensor:
        """[crops, D, H / stride, W / stride]. `scales` [blocks, crops] are the factors of stochastic depth."""

    def forward(
        self,
        images: Tensor,
        local_crops: Tensor | None = None,
        masks: Tensor | None = None,
        noise: Noise | None = None,
        patch_indices: Tensor | None = None,
        *,
        picks: Tensor | None = None,
    ) -> Features:
        patch_indices = picks if patch_indices is None else patch_indices
        assert masks is None
        scales, dtype = noise and noise.scales, next(self.stem().parameters()).dtype
        maps = [
            self.feature_map(crops.to(dtype), scales[size][:, 0] if scales else None)
            for size, crops in enumerate((images, local_crops))
            if crops is not None
        ]
        cells, patch = maps[0].movedim(1, -1), self.spec.patch_size
        if patch != self.spec.stride:  # a teacher's patches, or a probe's, lie on a grid of their own
            grid = images.shape[2] // patch, images.shape[3] // patch
            cells = resize(cells, grid, "bilinear", antialias=True).to(cells.dtype)
        patches = cells.flatten(1, 2)
        if patch_indices is not None:
            patches = patches.flatten(0, 1).index_select(0, patch_indices)
        return Features(self.norm(torch.cat([cells.mean((2, 3)) for cells in maps])), self.norm(patches))


class ChannelNorm(nn.LayerNorm):
    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.movedim(1, -1)).movedim(-1, 1)


class ConvNeXtBlock(nn.Module):
    def __init__(self, width: int, eps: float) -> None:
        super().__init__()
        self.depthwise = nn.Conv2d(width, width, 7, padding=3, groups=width)
        self.norm = nn.LayerNorm(width, eps)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)
        self.gamma = nn.Parameter(torch.empty(width))

    def forward(self, x: Tensor, scale: Tensor | None) -> Tensor:
        update = self.gamma * self.down(F.gelu(self.up(self.norm(self.depthwise(x).movedim(1, -1)))))
        if scale is not None:
            update = (update * scale[:, None, None, None]).to(x.dtype)
        return x + update.movedim(-1, 1)


class ConvNeXt(Convolutional):
    def __init__(self, spec: BackboneSpec) -> None:
        super().__init__()
        self.spec, widths, eps = spec, spec.widths, spec.norm_eps
        self.entries = nn.ModuleList(
            [nn.Sequential(nn.Conv2d(spec.channels, widths[0], 4, 4), ChannelNorm(widths[0], eps))]
        )
        for before, width in itertools.pairwise(widths):
            self.entries.append(nn.Sequential(ChannelNorm(before, eps), nn.Conv2d(before, width, 2, 2)))
        stages = zip(widths, spec.stages, strict=True)
        self.blocks = nn.ModuleList(ConvNeXtBlock(width, eps) for width, depth in stages for _ in range(depth))
        self.norm = nn.LayerNorm(spec.dim, eps)

    def feature_map(self, images: Tensor, scales: Tensor | None) -> Tensor:
        x, blocks = images, enumerate(self.blocks)
        for entry, depth in zip(self.entries, self.spec.stages, strict=True):
            x = entry(x)
            for index, block in itertools.islice(blocks, depth):
                x = block(x, None if scales is None else scales[index])
        return x

    def units(self) -> Iterable[nn.Module]:
        return self.blocks

    def stem(self) -> nn.Module:
        return self.get_submodule("entries.0.0")


class ResNet(Convolutional):
    """torchvision's layers, under its names."""

    def __init__(self, spec: BackboneSpec) -> None:
        from torchvision.models import resnet

        super().__init__()
        self.spec, self.norm = spec, nn.Identity()
        whole = resnet.ResNet(resnet.Bottleneck, spec.stages, norm_layer=SyncedBatchNorm)
        self.conv1, self.bn1 = nn.Conv2d(spec.channels, 64, 7, 2, 3, bias=False), whole.bn1
        self.layer1, self.layer2, self.layer3, self.layer4 = whole.layer1, whole.layer2, whole.layer3, whole.layer4

    def feature_map(self, images: Tensor, scales: Tensor | None) -> Tensor:
        x = F.max_pool2d(self.bn1(self.conv1(images)).relu(), 3, 2, 1)
        for block in self.units():
            x = block(x)
        return x

    def units(self) -> Iterable[nn.Module]:
        return itertools.chain(self.layer1, self.layer2, self.layer3, self.layer4)

    def stem(self) -> nn.Module:
        return self.conv1
