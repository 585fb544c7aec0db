"""The settings that say how an image becomes crops and masks."""

import math
from dataclasses import dataclass
from typing import Any

from dinotrain.config import conditions
from dinotrain.config.fields import MAX_CROP_SIZE, setting

BLUR_SIGMA = (0.1, 2.0)
BLUR_RADIUS = 4  # of the Gaussian kernel, at the default sigma
BOXES_RADIUS = 6  # of the three box blurs together, at the default sigma


@dataclass
class CropsConfig:
    global_size: int = setting(224, "Side of the two global crops in pixels.", least=1, most=MAX_CROP_SIZE, common=True)
    local_size: int = setting(
        96,
        "Side of a local crop in pixels.",
        least=1,
        most=MAX_CROP_SIZE,
        applies_when=(conditions.LOCAL_CROPS, conditions.ONE_CROP_SIZE),
        common=True,
    )
    local_count: int = setting(8, "Local crops per image.", least=0, most=256, common=True)
    global_area: list[float] = setting(
        [0.32, 1.0], "Range of a global crop's area, as a share of the image.", above=0, most=1, length=2
    )
    local_area: list[float] = setting(
        [0.05, 0.32],
        "Range of a local crop's area, as a share of the image.",
        above=0,
        most=1,
        length=2,
        applies_when=conditions.LOCAL_CROPS,
    )
    sizes: list[Any] = setting(
        [],
        "Mixed resolutions, as rows of [global side, local side, Gram side, share of the steps]. Each step draws one "
        "row, which replaces the other crop sizes.",
    )
    flip: float = setting(0.5, "Probability of a horizontal flip.", least=0, most=1)
    vertical_flip: float = setting(0.0, "Probability of a vertical flip.", least=0, most=1)
    turn: float = setting(
        0.0,
        "Probability of a rotation by 90°, 180° or 270°. With 0.75, all four orientations are equally likely.",
        least=0,
        most=1,
    )
    aspect: list[float] | None = setting(
        None,
        "Range of the aspect ratio (width over height) of a cropped region; null: 3/4 to 4/3.",
        least=0.01,
        most=100,
        length=2,
    )


@dataclass
class ColourConfig:
    jitter: float = setting(0.8, "Probability of colour jitter.", least=0, most=1)
    brightness: float = setting(
        0.4, "Largest change of brightness.", least=0, most=1, applies_when=conditions.COLOUR_JITTER
    )
    contrast: float = setting(
        0.4, "Largest change of contrast.", least=0, most=1, applies_when=conditions.COLOUR_JITTER
    )
    saturation: float = setting(
        0.2, "Largest change of saturation.", least=0, most=1, applies_when=conditions.COLOUR_JITTER
    )
    hue: float = setting(
        0.1,
        "Largest shift of hue, as a share of the colour circle.",
        least=0,
        most=0.5,
        applies_when=conditions.COLOUR_JITTER,
    )
    grey: float = setting(0.2, "Probability of greyscale.", least=0, most=1)
    blur: list[float] = setting(
        [0.0, 0.9, 0.5], "Probability of blur on global crop 1, global crop 2, local crops.", least=0, most=1, length=3
    )
    blur_kernel: str = setting(
        "gaussian",
        "`gaussian`: a kernel of 9×9 or more. `boxes`: three box blurs, as in Pillow.",
        choices=("gaussian", "boxes"),
        applies_when=conditions.BLUR,
    )
    solarise: float = setting(
        0.2, "Probability of solarising global crop 2, which inverts its bright values.", least=0, most=1
    )
    blur_sigma: list[float] = setting(
        list(BLUR_SIGMA),
        "Range of the blur's standard deviation in pixels.",
        least=0.01,
        most=32,
        length=2,
        applies_when=conditions.BLUR,
    )
    stain: float = setting(0.0, "HED stain jitter: largest change of each stain's scale and offset.", least=0, most=1)
    channel_brightness: float = setting(
        0.0, "Largest change of brightness, drawn separately for each channel.", least=0, most=1
    )
    channel_gamma: float = setting(
        1.0, "Each channel is raised to a random power between this and its inverse.", least=1, most=10
    )
    channel_dropout: float = setting(
        0.0, "Probability that a channel is set to zero. At least one channel is always kept.", least=0, below=1
    )
    noise: float = setting(
        0.0,
        "Largest standard deviation of added Gaussian noise. With `data.standardise`, it is relative to that of the "
        "channel.",
        least=0,
    )

    @property
    def blur_radius(self) -> int:
        if self.blur_kernel == "gaussian":
            return max(BLUR_RADIUS, math.ceil(2 * self.blur_sigma[1]))
        return max(BOXES_RADIUS, 3 * math.ceil(self.blur_sigma[1]))


@dataclass
class MasksConfig:
    share: float = setting(0.5, "Share of the global crops that get a mask.", least=0, most=1)
    ratio: list[float] = setting(
        [0.1, 0.5], "Range of the share of a crop's patches that a mask covers.", least=0, most=1, length=2
    )
    kind: str = setting(
        "exact",
        "`independent`: each crop draws whether it is masked, and how much. `stratified`: a fixed number of crops is "
        "masked, each with a ratio from its own slice of the range. `exact`: the same, but each mask is filled up to "
        "the top of its slice.",
        choices=("independent", "stratified", "exact"),
    )
