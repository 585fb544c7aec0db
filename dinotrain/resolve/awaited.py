"""What a job that waits for another (`cluster.after`) may name although it is not there yet."""

from pathlib import Path

from dinotrain.config.schema.training import Config
from dinotrain.config.students import student_config
from dinotrain.runs.folder import RunFolder
from dinotrain.runs.launches import JOB_SUFFIX, SMOKE, LaunchFolder, launches_of


def awaited_launch(config: Config, path: str | None) -> LaunchFolder | None:
    """The launched job, not yet over, that writes `path`."""
    if config.cluster.after is None or path is None:
        return None
    whole = Path(path).expanduser().absolute()
    for folder in (whole, *whole.parents[:3]):
        for run in (RunFolder(folder), RunFolder(Path(f"{folder}{JOB_SUFFIX}"))):
            if found := [launch for launch in launches_of(run) if launch.job_id and launch.command() != SMOKE]:
                return None if found[-1].outcome else found[-1]
    return None


def awaited_config(config: Config, path: str | None) -> Config | None:
    """The settings of the launched run that writes `path`."""
    if not path or not (launch := awaited_launch(config, path)) or launch.command():
        return None
    theirs = launch.config()
    below = Path(path).expanduser().absolute().relative_to(launch.run.path).parts
    return student_config(theirs, below[0]) if below and below[0] in theirs.students else theirs


def awaited_paths(config: Config) -> dict[str, str]:
    """By key."""
    paths = {
        "data.path": config.data.path,
        "init.weights": config.init.weights,
        "distill.teacher": config.distill.teacher,
        "gram.weights": config.gram.weights,
        "run.from": config.run.from_,
    }
    return {key: path for key, path in paths.items() if path and awaited_launch(config, path)}
