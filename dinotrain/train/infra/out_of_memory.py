"""The advice that a user gets when a step runs out of memory."""

from collections.abc import Iterator
from contextlib import contextmanager

from dinotrain.config.ranks import shard_size
from dinotrain.config.schema.operation import CHECKPOINTING_MODES
from dinotrain.config.schema.training import Config
from dinotrain.distributed.ranks import World
from dinotrain.errors import UserError, is_out_of_memory
from dinotrain.train.infra.runtime import Runtime


def memory_saving_overrides(config: Config, world: World, checkpointing: str) -> list[str]:
    """Return the overrides that save memory without changing the result, those that cost the least time first.

    `checkpointing` is the activation checkpointing to improve on.
    """
    compute = config.compute
    overrides = []
    if not compute.chunked_loss:
        overrides.append("compute.chunked_loss=true")
    if not config.model.has_batch_norm:
        stronger_modes = CHECKPOINTING_MODES[CHECKPOINTING_MODES.index(checkpointing) + 1 :]
        overrides += [f"compute.recompute={mode}" for mode in stronger_modes]
    if shard_size(compute, world.size, world.local_size) < world.size:
        overrides.append(f"compute.shard_size={world.size}" if compute.shard_size else "compute.sharding=full")
    if compute.keep_weights_mib and world.size > 1:
        overrides.append("compute.keep_weights_mib=0")
    if compute.keep_logits_mib and config.loss.targets == "sinkhorn":
        overrides.append("compute.keep_logits_mib=0")
    return overrides


@contextmanager
def out_of_memory_advice(config: Config, runtime: Runtime) -> Iterator[None]:
    """Turn an out-of-memory error into a `UserError` that lists the settings to try."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        world = runtime.world
        same_result = [*memory_saving_overrides(config, world, runtime.activation_checkpointing), "more GPUs"]
        other_result = ["a smaller model="]
        micro = _next_smaller_micro_batch(config)
        if micro is not None:
            other_result.insert(0, f"batch.micro={micro}")
        raise UserError(
            f"rank {world.rank} ran out of memory. These keep the result: {', '.join(same_result)}. "
            f"These alter it: {', '.join(other_result)}. `dinotrain plan` estimates what fits"
        ) from error


def _next_smaller_micro_batch(config: Config) -> int | None:
    """The result divides the present micro-batch, so any number of ranks that worked still does."""
    for size in range(config.batch.micro - 1, config.least_micro - 1, -1):
        if config.batch.micro % size == 0:
            return size
    return None
