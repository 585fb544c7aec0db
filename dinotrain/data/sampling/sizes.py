"""The sizes of a step's crops. They follow from the seed and the step, and so are the same on all ranks."""

from dataclasses import replace

from dinotrain.config.schema.schedule import Schedule
from dinotrain.config.schema.training import Config
from dinotrain.data.sampling.randomness import Purpose, generator


def config_at(config: Config, step: int) -> Config:
    """`config` with this step's crop sizes, and without the Gram term before its start."""
    if config.crops.sizes:
        configs, shares = zip(*config.by_size(), strict=True)
        rng = generator(config.seed, Purpose.SIZES, config.init.first_step + step)
        config = configs[rng.choice(len(shares), p=shares)]
    if step < config.gram.start_step:
        config = replace(config, schedule=replace(config.schedule, gram_weight=Schedule()))
    return config
