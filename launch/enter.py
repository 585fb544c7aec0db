"""Runs `-m MODULE WORDS` of a launch's copy of the code, in a container or behind another wrapper.

It is started by its path, because the wrapper may pass on no PYTHONPATH, nor any other variable.
"""

import json
import os
import runpy
import signal
import sys
from pathlib import Path

_NEEDED = (
    *("SLURM", "SUBMITIT_", "MASTER_", "CUDA_VISIBLE_DEVICES", "NCCL_", "GLOO_", "FI_", "OMP_NUM_THREADS"),
    *("TORCH_", "TORCHINDUCTOR_", "PYTORCH_", "DINOTRAIN_", "WANDB_", "HF_", "AWS_"),
)


def main() -> None:
    code, (handed, *words) = Path(__file__).absolute().parents[2], sys.argv[1:]
    if handed != "-":  # a file with the environment outside the wrapper
        pairs = (entry.partition("=") for entry in os.fsdecode(Path(handed).read_bytes()).split("\0"))
        os.environ.update({name: value for name, _, value in pairs if name.startswith(_NEEDED)})
        Path(handed).unlink()
    os.environ.update(json.loads((code.parent / "settings.json").read_bytes())["cluster"]["environment"])
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(code), os.environ.get("PYTHONPATH")]))
    sys.path.insert(0, str(code))
    for number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2):  # the wrapper was made to ignore them
        signal.signal(number, signal.SIG_DFL)
    sys.argv = words[words.index("-m") + 1 :]
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    main()
