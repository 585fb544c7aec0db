"""Runs a module of a launch's copy of the code inside a container, or behind another wrapper.

    python enter.py ENVIRONMENT_FILE -m MODULE ARGUMENTS...

This script is started by its path, because a wrapper may drop PYTHONPATH and all other variables. ENVIRONMENT_FILE
holds the variables from outside the wrapper, as `env -0` prints them. It is `-` if the wrapper passes them on.
"""

import json
import os
import runpy
import signal
import sys
from pathlib import Path

# The prefixes of the variables that are restored inside the wrapper.
_RESTORED_PREFIXES = (
    "SLURM",
    "SUBMITIT_",
    "MASTER_",
    "CUDA_VISIBLE_DEVICES",
    "NCCL_",
    "GLOO_",
    "FI_",
    "OMP_NUM_THREADS",
    "TORCH_",
    "TORCHINDUCTOR_",
    "PYTORCH_",
    "DINOTRAIN_",
    "WANDB_",
    "HF_",
    "AWS_",
)


def main() -> None:
    code = Path(__file__).absolute().parents[3]  # this file is <launch>/code/dinotrain/launch/slurm/enter.py
    environment_file, *arguments = sys.argv[1:]
    if environment_file != "-":
        _restore_environment(Path(environment_file))
    settings = json.loads((code.parent / "settings.json").read_bytes())
    os.environ.update(settings["cluster"]["environment"])

    earlier_path = os.environ.get("PYTHONPATH")
    os.environ["PYTHONPATH"] = f"{code}{os.pathsep}{earlier_path}" if earlier_path else str(code)
    sys.path.insert(0, str(code))

    # The wrapper was started with these signals ignored, and this process has inherited that.
    for number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, signal.SIG_DFL)

    sys.argv = arguments[arguments.index("-m") + 1 :]
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)


def _restore_environment(file: Path) -> None:
    """Also deletes the file, because it may hold keys."""
    for entry in os.fsdecode(file.read_bytes()).split("\0"):
        name, _, value = entry.partition("=")
        if name.startswith(_RESTORED_PREFIXES):
            os.environ[name] = value
    file.unlink()


if __name__ == "__main__":
    main()
