"""ConvNeXt and ResNet. Their CLS feature is the mean of the last map, and their patches are its cells."""

import itertools
from abc import abstractmethod

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dinotrain.config.network import BackboneSpec
from dinotrain.models.backbone import Backbone, Features
from dinotrain.models.batch_norm import SyncedBatchNorm
from dinotrain.models.randomness import ForwardRandomness
from dinotrain.models.resize import resize


class Convolutional(Backbone):
    norm: nn.Module

    @abstractmethod
    def feature_map(self, images: Tensor, scales: Tensor | None) -> Tensor:
        """Return [crops, dim, height / stride, width / stride]. `scales` [blocks, crops] are drop path's factors."""

    def forward(
        self,
        images: Tensor,
        local_crops: Tensor | None = None,
        masks: Tensor | None = None,
        randomness: ForwardRandomness | None = None,
        patch_indices: Tensor | None = None,
    ) -> Features:
        assert masks is None
        dtype = next(self.stem().parameters()).dtype
        scales = randomness.scales if randomness else None
        crops_by_size = [images] if local_crops is None else [images, local_crops]
        maps = []
        for size, crops in enumerate(crops_by_size):
            # These blocks have one residual branch, so they use the first of the two draws.
            maps.append(self.feature_map(crops.to(dtype), scales[size][:, 0] if scales else None))

        cells = maps[0].movedim(1, -1)
        patch_size = self.spec.patch_size
        if patch_size != self.spec.stride:  # A teacher or a probe needs the patches on its own grid.
            grid = images.shape[2] // patch_size, images.shape[3] // patch_size
            cells = resize(cells, grid, "bilinear", antialias=True).to(cells.dtype)
        patches = cells.flatten(1, 2)
        if patch_indices is not None:
            patches = patches.flatten(0, 1).index_select(0, patch_indices)
        cls = torch.cat([feature_map.mean((2, 3)) for feature_map in maps])
        return Features(self.norm(cls), self.norm(patches))


class ChannelNorm(nn.LayerNorm):
    """LayerNorm over the channels of a [crops, channels, height, width] map."""

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.movedim(1, -1)).movedim(-1, 1)


class ConvNeXtBlock(nn.Module):
    def __init__(self, width: int, eps: float) -> None:
        super().__init__()
        self.depthwise = nn.Conv2d(width, width, 7, padding=3, groups=width)
        self.norm = nn.LayerNorm(width, eps)
        self.up = nn.Linear(width, 4 * width)
        self.down = nn.Linear(4 * width, width)
        self.gamma = nn.Parameter(torch.empty(width))

    def forward(self, x: Tensor, scale: Tensor | None) -> Tensor:
        normed = self.norm(self.depthwise(x).movedim(1, -1))
        update = self.gamma * self.down(F.gelu(self.up(normed)))
        if scale is not None:
            update = (update * scale[:, None, None, None]).to(x.dtype)
        return x + update.movedim(-1, 1)


class ConvNeXt(Convolutional):
    def __init__(self, spec: BackboneSpec) -> None:
        super().__init__()
        self.spec = spec
        widths = spec.widths
        eps = spec.norm_eps
        # Each stage is entered through a downsampling layer. The first of them is the stem.
        self.entries = nn.ModuleList(
            [nn.Sequential(nn.Conv2d(spec.channels, widths[0], 4, 4), ChannelNorm(widths[0], eps))]
        )
        for previous_width, width in itertools.pairwise(widths):
            self.entries.append(nn.Sequential(ChannelNorm(previous_width, eps), nn.Conv2d(previous_width, width, 2, 2)))
        self.blocks = nn.ModuleList()
        for width, depth in zip(widths, spec.stages, strict=True):
            self.blocks.extend(ConvNeXtBlock(width, eps) for _ in range(depth))
        self.norm = nn.LayerNorm(spec.dim, eps)

    def feature_map(self, images: Tensor, scales: Tensor | None) -> Tensor:
        x = images
        first_block = 0
        for entry, depth in zip(self.entries, self.spec.stages, strict=True):
            x = entry(x)
            for index in range(first_block, first_block + depth):
                x = self.blocks[index](x, None if scales is None else scales[index])
            first_block += depth
        return x

    def list_blocks(self) -> list[nn.Module]:
        return list(self.blocks)

    def stem(self) -> nn.Module:
        return self.get_submodule("entries.0.0")


class ResNet(Convolutional):
    """A bottleneck ResNet, with torchvision's layers and their names."""

    def __init__(self, spec: BackboneSpec) -> None:
        from torchvision.models import resnet

        super().__init__()
        self.spec = spec
        self.norm = nn.Identity()
        template = resnet.ResNet(resnet.Bottleneck, spec.stages, norm_layer=SyncedBatchNorm)
        self.conv1 = nn.Conv2d(spec.channels, 64, kernel_size=7, stride=2, padding=3, bias=False)
        self.bn1 = template.bn1
        self.layer1 = template.layer1
        self.layer2 = template.layer2
        self.layer3 = template.layer3
        self.layer4 = template.layer4

    def feature_map(self, images: Tensor, scales: Tensor | None) -> Tensor:
        x = F.max_pool2d(self.bn1(self.conv1(images)).relu(), kernel_size=3, stride=2, padding=1)
        for block in self.list_blocks():
            x = block(x)
        return x

    def list_blocks(self) -> list[nn.Module]:
        return [*self.layer1, *self.layer2, *self.layer3, *self.layer4]

    def stem(self) -> nn.Module:
        return self.conv1
