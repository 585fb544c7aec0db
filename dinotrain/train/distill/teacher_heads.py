"""Heads for a teacher that has none, as released weights do.

Before the distillation starts, a short run trains heads on the teacher's frozen backbone.
"""

import copy
import math
from dataclasses import replace
from pathlib import Path

from dinotrain.config.composition import compose_config
from dinotrain.config.paths import is_same_path
from dinotrain.config.schema.objective import DistillConfig, GramConfig, NeighboursConfig
from dinotrain.config.schema.operation import WandbConfig
from dinotrain.config.schema.run import InitConfig, RunConfig
from dinotrain.config.schema.schedule import Duration
from dinotrain.config.schema.training import Config
from dinotrain.errors import UserError
from dinotrain.plugins.base import Dataset, Transform
from dinotrain.plugins.selection import active
from dinotrain.runs.remote import located, with_urls
from dinotrain.weights.backbone import find_checkpoint, open_backbone
from dinotrain.weights.stored_backbone import StoredBackbone

# How the heads learn. A resume compares these values with the stored ones, so they must not change.
_HEAD_TRAINING = {
    "optim.layer_decay": "0.9",
    "schedule.lr_scaling": "none",
    "schedule.head_lr": "5.0e-4",
    "schedule.lr": "{peak:2.0e-5,warmup:{share:0.05}}",
    "schedule.momentum.peak": "0.97",
    "schedule.temperature": "{start:0.04,peak:0.04}",
}


def heads_are_done(folder: Path, student: Config) -> bool:
    """Whether `folder` holds a finished run of the heads. Refuses one that was made for other settings."""
    saved = find_checkpoint(folder)
    if not saved:
        return False
    stored = saved.config
    is_same_teacher = is_same_path(stored.init.weights, student.distill.teacher, stored.record.cwd)
    if not is_same_teacher or stored.init.network != student.distill.network or stored.heads != student.heads:
        raise UserError(
            f"{folder} holds heads for another teacher ({stored.init.weights}) or other heads.* settings; "
            "delete that folder, or choose a new run.dir"
        )
    return saved.step == stored.run.steps


def heads_config(student: Config, folder: Path, ranks: int) -> Config:
    """The settings of the run that trains the heads, with the prototypes, data and crops of the resolved `student`."""
    distill = student.distill
    assert distill.teacher is not None
    recipe = compose_config(_HEAD_TRAINING)
    teacher_spec = open_backbone(distill.teacher, distill.network).spec
    steps = max(distill.head_training.steps or 0, 1)

    config = copy.deepcopy(student)
    config.name = "continue"  # Stored runs of heads have this name.
    config.run = RunConfig(with_urls(str(folder)), steps, accept_changes=student.run.accept_changes)

    # The network is the teacher's backbone, which stays frozen.
    config.init = InitConfig(distill.teacher, network=distill.network)
    config.model = replace(teacher_spec, mask_token=teacher_spec.has_attention, drop_path=0.0, rope_rescale=1.0)

    config.schedule = recipe.schedule
    config.schedule.backbone_freeze = Duration(steps)
    config.optim = recipe.optim
    config.adapt = recipe.adapt
    config.loss = recipe.loss
    config.loss.koleo_weight = 0.0  # KoLeo acts only on the backbone

    # Everything that concerns only the student is switched off.
    config.students = {}
    config.distill = DistillConfig()
    config.gram = GramConfig()
    config.neighbours = NeighboursConfig()
    config.wandb = WandbConfig()
    config.log.report = False
    config.log.tensorboard = False
    config.checkpoint = replace(student.checkpoint, keep=1, keep_every=None, snapshot_every=0)
    config.ext = {plugin.name: config.ext[plugin.name] for plugin in active(student, Dataset, Transform)}

    if config.micro_batches % ranks:  # this can happen with several students, whose ranks all train the heads
        config.batch.size = math.ceil(config.micro_batches / ranks) * ranks * config.batch.micro
    return config


def teacher_with_heads(teacher: StoredBackbone, folder: Path) -> StoredBackbone:
    """The teacher as the finished run in `folder` stored it, with the lineage of the original weights."""
    saved = find_checkpoint(located(with_urls(str(folder))))
    assert saved is not None
    return replace(StoredBackbone.in_checkpoint(saved), lineage=teacher.lineage)
