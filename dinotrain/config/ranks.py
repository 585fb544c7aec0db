"""Which numbers of ranks can share a run's batch and weights."""

from dinotrain.config.schema.operation import ComputeConfig
from dinotrain.config.schema.training import Config
from dinotrain.errors import UserError


class UnevenBatch(UserError):
    """The ranks cannot share the batch. The message gives the cause, and after a semicolon the remedy."""


def shard_size(settings: ComputeConfig, ranks: int, ranks_per_node: int) -> int:
    """The number of ranks that together hold one copy of the weights."""
    sizes = {"full": ranks, "hybrid": settings.shard_size or ranks_per_node, "replicate": 1}
    size = sizes[settings.sharding]
    if ranks % size:
        raise UserError(f"compute.shard_size={size} must divide the {ranks} ranks")
    return size


def check_world_size(config: Config, ranks: int) -> None:
    """Every rank must get the same number of micro-batches, and those must line up with the losses' groups."""
    if config.micro_batches % ranks:
        raise UnevenBatch(
            f"{ranks} ranks cannot share {config.micro_batches} micro-batches (batch.size={config.batch.size}, "
            f"batch.micro={config.batch.micro}); use a number of ranks in {divisors(config.micro_batches)}, "
            f"or {_fitting_batches(config, ranks)} (a run that has begun also needs run.accept_changes=true for that)"
        )
    per_rank = config.micro_batches // ranks
    for key, group in config.loss_groups.items():
        if not _lines_up(per_rank, group):
            loss = "KoLeo" if key == "loss.koleo_group" else "that loss"
            raise UnevenBatch(
                f"each of {ranks} ranks holds {per_rank} micro-batches, which do not line up with {loss}'s groups of "
                f"{group} ({key}={group * config.batch.micro}); use another number of ranks"
            )


def divisors(number: int) -> list[int]:
    return [divisor for divisor in range(1, number + 1) if number % divisor == 0]


def _lines_up(per_rank: int, group: int) -> bool:
    """Whether a rank holds whole groups, or a group spans whole ranks. Both are counted in micro-batches."""
    return per_rank % group == 0 or group % per_rank == 0


def _fitting_batches(config: Config, ranks: int) -> str:
    """The overrides of the batch that this number of ranks could share."""
    advice = f"batch.size={_nearest_batch_size(config, ranks)}"
    if config.batch.size % ranks:
        return advice
    sizes = divisors(config.batch.size // ranks)
    micros = [micro for micro in sizes if config.least_micro <= micro < config.batch.micro]
    if micros:
        return f"batch.micro={micros[-1]}, or {advice}"
    return advice


def _nearest_batch_size(config: Config, ranks: int) -> int:
    """The largest size below the present one that fits, or else the smallest above it."""
    unit = ranks * config.batch.micro
    fitting = []
    for per_rank in range(1, config.batch.size // unit + 2):
        if all(_lines_up(per_rank, group) for group in config.loss_groups.values()):
            fitting.append(unit * per_rank)
    smaller = [size for size in fitting if size <= config.batch.size]
    return max(smaller) if smaller else min(fitting)
