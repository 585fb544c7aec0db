"""Finds the inputs that do not exist yet, because the job waits for another job (`cluster.after`) that writes them."""

from pathlib import Path

from dinotrain.config.schema.training import Config
from dinotrain.config.students import student_config
from dinotrain.runs.folder import RunFolder
from dinotrain.runs.launches import JOB_SUFFIX, LaunchFolder, launches_of


def awaited_launch(config: Config, path: str | None) -> LaunchFolder | None:
    """The launch that writes `path`, unless its job is already over."""
    if config.cluster.after is None or path is None:
        return None
    absolute = Path(path).expanduser().absolute()
    # The deepest path within a run is that of a student's checkpoint: RUN/STUDENT/checkpoints/STEP.
    for folder in (absolute, *absolute.parents[:3]):
        for run in (RunFolder(folder), RunFolder(Path(f"{folder}{JOB_SUFFIX}"))):
            submitted = [launch for launch in launches_of(run) if launch.job_id and not launch.is_smoke_test]
            if submitted:
                return None if submitted[-1].outcome else submitted[-1]
    return None


def awaited_config(config: Config, path: str | None) -> Config | None:
    """The settings of the launched run that writes `path`."""
    if not path:
        return None
    launch = awaited_launch(config, path)
    if launch is None or launch.command():  # a command other than `train` has no training settings
        return None
    awaited = launch.config()
    subfolders = Path(path).expanduser().absolute().relative_to(launch.run.path).parts
    if subfolders and subfolders[0] in awaited.students:
        return student_config(awaited, subfolders[0])
    return awaited


def awaited_paths(config: Config) -> dict[str, str]:
    """The paths that an awaited job has yet to write, by the key of their setting."""
    paths = {
        "data.path": config.data.path,
        "init.weights": config.init.weights,
        "distill.teacher": config.distill.teacher,
        "gram.weights": config.gram.weights,
        "run.from": config.run.from_,
    }
    return {key: path for key, path in paths.items() if path and awaited_launch(config, path)}
