"""The `dinotrain` command. `commands.py` lists the subcommands, and `entry.py` runs one.

The modules here import PyTorch, Hydra and the code of a command only once its settings are known to be valid. That
keeps `--help` and error messages fast.
"""

# The console script names `dinotrain.cli:main`, and a launched job calls `dinotrain.cli.run_command`.
from dinotrain.cli.entry import main, run_command

__all__ = ["main", "run_command"]
