"""Released weights have no heads. To teach, they first get some: in a run of `continue` whose backbone stays frozen."""

import copy
from dataclasses import replace
from pathlib import Path

from dinotrain.config.composition import compose_config
from dinotrain.config.paths import is_same_path
from dinotrain.config.schema.objective import DistillConfig, GramConfig
from dinotrain.config.schema.operation import WandbConfig
from dinotrain.config.schema.run import InitConfig, RunConfig
from dinotrain.config.schema.schedule import Duration
from dinotrain.config.schema.training import Config
from dinotrain.errors import UserError
from dinotrain.plugins.base import Dataset, Transform
from dinotrain.plugins.selection import active
from dinotrain.runs.remote import with_urls
from dinotrain.weights.backbone import find_checkpoint, open_backbone


def heads_are_done(folder: Path, config: Config) -> bool:
    """`config` is the student's."""
    if not (saved := find_checkpoint(folder)):
        return False
    theirs, distill = saved.config, config.distill
    is_same = is_same_path(theirs.init.weights, distill.teacher, theirs.record.cwd)
    if not is_same or (theirs.init.network, theirs.heads) != (distill.network, config.heads):
        raise UserError(
            f"{folder} holds heads for another teacher ({theirs.init.weights}) or other heads.* settings; "
            "delete that folder, or choose a new run.dir"
        )
    return saved.step == theirs.run.steps


def heads_config(config: Config, folder: Path, ranks: int) -> Config:
    """`config` is the student's, settled. The heads get its prototypes, data and views."""
    assert config.distill.teacher is not None
    own, usual, spec = (
        copy.deepcopy(config),
        compose_config({"recipe": "continue"}),
        open_backbone(config.distill.teacher, config.distill.network).spec,
    )
    own.name, own.students, own.schedule, own.optim, own.loss = "continue", {}, usual.schedule, usual.optim, usual.loss
    own.distill, own.gram, own.wandb, own.init = (
        DistillConfig(),
        GramConfig(),
        WandbConfig(),
        InitConfig(config.distill.teacher, network=config.distill.network),
    )
    own.run = RunConfig(
        with_urls(str(folder)),
        max(config.distill.head_training.steps or 0, 1),
        accept_changes=config.run.accept_changes,
    )
    own.schedule.backbone_freeze = Duration(own.run.steps)
    own.model = replace(spec, mask_token=spec.has_attention, drop_path=0.0, rope_rescale=1.0)
    own.checkpoint = replace(config.checkpoint, keep=1, keep_every=None, snapshot_every=0)
    own.log.report = own.log.tensorboard = False
    own.ext = {plugin.name: own.ext[plugin.name] for plugin in active(config, Dataset, Transform)}
    own.adapt = usual.adapt
    own.loss.koleo_weight = 0.0  # it acts on the backbone alone
    if own.micro_batches % ranks:  # as with several students
        own.batch.size = -(-own.micro_batches // ranks) * ranks * own.batch.micro
    return own
