"""Refuses a training job that cannot work, before any network is allocated."""

from pathlib import Path
from typing import NamedTuple

from dinotrain.config.schema.training import Config
from dinotrain.config.students import student_config
from dinotrain.data.loader import check_shared_memory
from dinotrain.data.sources.base import Source
from dinotrain.errors import UserError
from dinotrain.eval.online import OnlineEvaluation
from dinotrain.eval.online_sets import build_evaluation
from dinotrain.models.modified import exported_weights
from dinotrain.plugins.base import Model, Transform
from dinotrain.plugins.selection import active
from dinotrain.runs.folder import RunFolder
from dinotrain.runs.recovery import newest_listed
from dinotrain.runs.remote import working_copy
from dinotrain.train.distill.student_groups import StudentGroup
from dinotrain.train.loggers.tensorboard import require_tensorboard
from dinotrain.train.start.find import find_start
from dinotrain.train.start.run_data import open_run_data


class Inputs(NamedTuple):
    """What `check_inputs` has opened and found out."""

    source: Source
    evaluation: OnlineEvaluation
    needs_teacher_heads: bool
    steps: range  # the steps that are left to take


def run_folder(config: Config) -> RunFolder:
    """The run's folder on this machine. For a run at a URL, that is its local copy."""
    assert config.run.dir is not None
    return RunFolder(working_copy(config.run.dir))


def check_inputs(config: Config, is_here: bool = True) -> Inputs:
    """Check the run folder, the data and the weights to start from. This writes nothing but an index of new shards.

    `is_here` is false for a job that will run in another environment, whose packages cannot be checked from here.
    """
    students = [student_config(config, name) for name in config.students] or [config]
    _check_run_folders(config, students)
    if is_here:
        require_tensorboard(config)
    if active(config, Model):
        for student in students:
            exported_weights(student)  # fail now if the export would, since the first one comes long after the start

    source = open_run_data(config, newest_listed(run_folder(students[0])))
    # Every student's start is checked. They all go on from the same step, so the first one speaks for all.
    starts = [find_start(student, source, newest_listed(run_folder(student)), len(source)) for student in students]
    resolved, start = starts[0]
    evaluation = build_evaluation(config, source, resumes=start.steps_done > 0)
    return Inputs(source, evaluation, start.needs_teacher_heads, range(start.steps_done, resolved.run.steps or 0))


def check_loader_memory(groups: list[StudentGroup]) -> None:
    """Check that this machine's shared memory can hold the batches that the loader workers hand over."""
    for group in groups:
        config = group.config
        world = group.runtime.world
        pixels = max(variant.pixels_per_image for variant, _ in config.by_size())
        bytes_per_value = 4 if active(config, Transform) else 1  # a plug-in's crops are float32
        batch_bytes = config.batch.micro * config.model.channels * pixels * bytes_per_value
        ranks_on_node = min(world.size, world.local_size)
        batches_per_step = config.micro_batches // world.size
        check_shared_memory(batch_bytes, group.runtime.workers.count, ranks_on_node, "data.workers", batches_per_step)


def _check_run_folders(config: Config, students: list[Config]) -> None:
    run_folder(config).check()
    for student in students:
        run_folder(student).check()
    if config.data.path and Path(config.data.path).expanduser().resolve() == run_folder(config).path.resolve():
        raise UserError(f"run.dir={config.run.dir} is the folder of the images; choose one beside it")
