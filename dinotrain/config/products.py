"""Limits on sizes that several settings multiply up to, though each is within its own range."""

from collections.abc import Iterator

from dinotrain.config.block_cost import block_weights
from dinotrain.config.network import BackboneSpec
from dinotrain.config.schema.training import Config

MOST_PARAMETERS = 10**12
MOST_TOKENS = 2**18
MOST_PIXELS = 10**11
MOST_STAGES = 8


def oversized(config: Config) -> Iterator[str]:
    model = config.model
    if len(model.stages) > MOST_STAGES:
        yield f"model.stages must have at most {MOST_STAGES} entries"
    if (count := _parameters(model)) > MOST_PARAMETERS:
        yield f"the model.* settings give about {count:,} parameters; the limit is {MOST_PARAMETERS:,}"
    for sized, _ in config.by_size():
        crops = sized.crops
        sides = [crops.global_size, sized.gram_size or 0] * 2 + [crops.local_size] * crops.local_count
        if (patches := (max(sides) // model.patch_size) ** 2) > MOST_TOKENS:
            yield (
                f"a crop of {max(sides)} px has {patches:,} patches at model.patch_size={model.patch_size}; "
                f"the limit is {MOST_TOKENS:,}"
            )
        if (pixels := config.batch.micro * model.channels * sum(side**2 for side in sides)) > MOST_PIXELS:
            yield (
                f"the crops of batch.micro={config.batch.micro} images hold {pixels:,} pixel values; "
                f"the limit is {MOST_PIXELS:,}"
            )


def _parameters(model: BackboneSpec) -> int:
    """Of the large matrices only."""
    if not model.has_attention:
        return sum(8 * blocks * width**2 for blocks, width in zip(model.stages, model.widths, strict=False))
    embeddings = model.dim * (model.channels * model.patch_size**2 + (model.table_grid or 0) ** 2)
    return model.depth * block_weights(model) + embeddings
