"""Which numbers of ranks can share a run's batch and weights."""

from dinotrain.config.schema.operation import ComputeConfig
from dinotrain.config.schema.training import Config
from dinotrain.errors import UserError


class UnevenBatch(UserError):
    """Its message gives the cause, and after a semicolon what to do."""


def shard_size(settings: ComputeConfig, ranks: int, ranks_per_node: int) -> int:
    """The ranks that together hold one copy of the weights."""
    size = {"full": ranks, "hybrid": settings.shard_size or ranks_per_node, "replicate": 1}[settings.sharding]
    if ranks % size:
        raise UserError(f"compute.shard_size={size} must divide the {ranks} ranks")
    return size


def check_world_size(config: Config, ranks: int) -> None:
    if config.micro_batches % ranks == 0:
        each = config.micro_batches // ranks
        for key, group in config.loss_groups.items():
            if not _lines_up(each, group):
                owner = "KoLeo" if key == "loss.koleo_group" else "that loss"
                raise UnevenBatch(
                    f"each of {ranks} ranks holds {each} micro-batches, which do not line up with {owner}'s groups of "
                    f"{group} ({key}={group * config.batch.micro}); use another number of ranks"
                )
        return
    size, least_micro = config.batch.size, 2 if config.loss.koleo_weight else 1
    counts = divisors(config.micro_batches)
    micros = [micro for micro in divisors(size // ranks) if least_micro <= micro < config.batch.micro]
    unit = ranks * config.batch.micro
    groups = config.loss_groups.values()
    whole = [unit * each for each in range(1, size // unit + 2) if all(_lines_up(each, group) for group in groups)]
    nearest = min(whole, key=lambda other: (other > size, abs(other - size)))
    remedy = (f"batch.micro={micros[-1]}, or " if micros and size % ranks == 0 else "") + f"batch.size={nearest}"
    raise UnevenBatch(
        f"{ranks} ranks cannot share {config.micro_batches} micro-batches (batch.size={size}, "
        f"batch.micro={config.batch.micro}); use a number of ranks in {counts}, or {remedy} "
        "(a run that has begun also needs run.accept_changes=true for that)"
    )


def _lines_up(each: int, group: int) -> bool:
    return each % group == 0 or group % each == 0


def divisors(number: int) -> list[int]:
    return [divisor for divisor in range(1, number + 1) if number % divisor == 0]
