"""The Hydra groups that a command line may choose from."""

from importlib.resources import files

GROUPS = ("recipe", "model", "data")


def group_options(group: str) -> list[str]:
    names = (entry.name for entry in (files("dinotrain.conf") / group).iterdir())
    return sorted(name.removesuffix(".yaml") for name in names if name.endswith(".yaml"))
