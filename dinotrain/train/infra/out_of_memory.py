"""What to try when a step does not fit."""

from collections.abc import Iterator
from contextlib import contextmanager

from dinotrain.config.ranks import shard_size
from dinotrain.config.schema.training import Config
from dinotrain.distributed.ranks import World
from dinotrain.errors import UserError, is_out_of_memory


def savings(config: Config, world: World) -> list[str]:
    """Overrides that save memory and keep the result, the cheapest in time first."""
    compute = config.compute
    can_spread = shard_size(compute, world.size, world.local_size) < world.size
    options = {
        "compute.chunked_loss=true": not compute.chunked_loss,
        "compute.recompute=selective": compute.recompute == "none" and not config.model.has_batch_norm,
        "compute.recompute=full": compute.recompute != "full" and not config.model.has_batch_norm,
        "compute.sharding=full": can_spread and not compute.shard_size,
        f"compute.shard_size={world.size}": can_spread and compute.shard_size,
        "compute.keep_weights_mib=0": compute.keep_weights_mib and world.size > 1,
        "compute.keep_logits_mib=0": compute.keep_logits_mib and config.loss.targets == "sinkhorn",
    }
    return [word for word, helps in options.items() if helps]


def smaller_micro_batches(config: Config) -> list[int]:
    """Largest first. Each divides the present one, so any number of ranks that worked still does."""
    micro, least = config.batch.micro, 2 if config.loss.koleo_weight else 1
    return [size for size in range(micro - 1, least - 1, -1) if micro % size == 0]


@contextmanager
def advising(config: Config, world: World) -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        keeping = [*savings(config, world), "more GPUs"]
        altering = [*(f"batch.micro={size}" for size in smaller_micro_batches(config)[:1]), "a smaller model="]
        raise UserError(
            f"rank {world.rank} ran out of memory. These keep the result: {', '.join(keeping)}. "
            f"These alter it: {', '.join(altering)}. `dinotrain plan` estimates what fits"
        ) from error
