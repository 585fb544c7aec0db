"""The settings that say how an image becomes crops and masks."""

import math
from dataclasses import dataclass
from typing import Any

from dinotrain.config.fields import MOST_SIDE, setting

BLUR_SIGMA = (0.1, 2.0)
BLUR_RADIUS, BOXES_RADIUS = 4, 6  # of the Gaussian kernel and of three boxes, at those widths


@dataclass
class CropsConfig:
    global_size: int = setting(224, "Side of the two global crops in pixels.", least=1, most=MOST_SIDE)
    local_size: int = setting(96, "Side of a local crop.", least=1, most=MOST_SIDE)
    local_count: int = setting(8, "Local crops per image.", least=0, most=256)
    global_area: list[float] = setting([0.32, 1.0], "Range of a global crop's area.", above=0, most=1, length=2)
    local_area: list[float] = setting([0.05, 0.32], "Range of a local crop's area.", above=0, most=1, length=2)
    sizes: list[Any] = setting(
        [], "Rows of [global, local, Gram side, share of the steps]. Each step draws one, in place of the sides above."
    )
    flip: float = setting(0.5, "Probability of a horizontal flip.", least=0, most=1)
    vertical_flip: float = setting(0.0, "Probability of a vertical flip.", least=0, most=1)
    turn: float = setting(0.0, "Probability of one, two or three quarter turns; 0.75 favours none.", least=0, most=1)
    aspect: list[float] | None = setting(
        None, "Range of a region's width over its height; null: 3/4 to 4/3.", least=0.01, most=100, length=2
    )


@dataclass
class ColourConfig:
    jitter: float = setting(0.8, "Probability of colour jitter.", least=0, most=1)
    brightness: float = setting(0.4, "Largest change of brightness.", least=0, most=1)
    contrast: float = setting(0.4, "Largest change of contrast.", least=0, most=1)
    saturation: float = setting(0.2, "Largest change of saturation.", least=0, most=1)
    hue: float = setting(0.1, "Largest turn of hue, as a share of the circle.", least=0, most=0.5)
    grey: float = setting(0.2, "Probability of greyscale.", least=0, most=1)
    blur: list[float] = setting(
        [0.0, 0.9, 0.5], "Probability of blur on global crop 1, global crop 2, local crops.", least=0, most=1, length=3
    )
    blur_kernel: str = setting(
        "gaussian", "A Gaussian of 9×9 or more, or Pillow's three boxes.", choices=("gaussian", "boxes")
    )
    solarise: float = setting(0.2, "Probability of inverting the bright values of global crop 2.", least=0, most=1)
    blur_sigma: list[float] = setting(
        list(BLUR_SIGMA), "Range of the blur's width in pixels.", least=0.01, most=32, length=2
    )
    stain: float = setting(0.0, "HED stain jitter: largest change of each stain's scale and offset.", least=0, most=1)
    channel_brightness: float = setting(0.0, "Largest change of each channel's own brightness.", least=0, most=1)
    channel_gamma: float = setting(1.0, "Each channel is raised to up to this power, or 1/it.", least=1, most=10)
    channel_dropout: float = setting(0.0, "Probability that a channel is zeroed; one always stays.", least=0, below=1)
    noise: float = setting(
        0.0, "Largest deviation of Gaussian noise; with `data.standardise`, over the channel's own.", least=0
    )

    @property
    def blur_radius(self) -> int:
        if self.blur_kernel == "gaussian":
            return max(BLUR_RADIUS, math.ceil(2 * self.blur_sigma[1]))
        return max(BOXES_RADIUS, 3 * math.ceil(self.blur_sigma[1]))


@dataclass
class MasksConfig:
    share: float = setting(0.5, "Share of the global crops that get a mask.", least=0, most=1)
    ratio: list[float] = setting([0.1, 0.5], "Range of a mask's share of its crop.", least=0, most=1, length=2)
    kind: str = setting(
        "exact",
        "`independent`: each crop draws whether and how much. `stratified`: a fixed number of crops, one in each "
        "slice of the range. `exact`: the same, filled up to the top of each slice.",
        choices=("independent", "stratified", "exact"),
    )
