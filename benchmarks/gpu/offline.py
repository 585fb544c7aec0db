"""Runs Python with the given arguments on a node that has PyTorch but no network, and installs nothing.

What the node lacks comes from the wheels of `make gpu-wheels`, unpacked into a temporary folder. This module may
import only the standard library.
"""

import argparse
import os
import re
import signal
import subprocess
import sys
import tempfile
import zipfile
from importlib import metadata
from pathlib import Path

ROOT = Path(__file__).parents[2]
WHEELS = ROOT / ".gpu-wheels"
# What training and the GPU tests cannot start without. A test that needs an extra says so itself.
FROM_WHEELS = ("hydra-core", "omegaconf", "antlr4-python3-runtime", "braceexpand")
FROM_THE_NODE = ("torch", "torchvision", "numpy", "pillow", "pytest", "pyyaml", "safetensors", "tifffile", "tqdm")


def _is_in(name: str, search_path: list[str]) -> bool:
    return any(True for _ in metadata.distributions(name=name, path=search_path))


def _version(wheel: Path) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", wheel.name.split("-")[1])]


def unpack_missing(wheels: Path, folder: str) -> None:
    """The node's own version of a package wins, and otherwise its newest wheel."""
    newest = {wheel.name.partition("-")[0].lower(): wheel for wheel in sorted(wheels.glob("*-*.whl"), key=_version)}
    for name, wheel in newest.items():
        if not _is_in(name, sys.path):
            with zipfile.ZipFile(wheel) as archive:
                archive.extractall(folder)


def obstacles(wheels: Path, folder: str) -> list[str]:
    cures = {
        FROM_WHEELS: f"Run `make gpu-wheels` on a machine with a network, and copy its wheels to {wheels}.",
        FROM_THE_NODE: "Choose an environment that has them with PYTHON=.",
    }
    return [
        f"{sys.executable} lacks {', '.join(missing)}. {cure}"
        for names, cure in cures.items()
        if (missing := [name for name in names if not _is_in(name, [folder, *sys.path])])
    ]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--wheels", type=Path, default=WHEELS)
    parser.add_argument("arguments", nargs="+", help="after --, such as: -- -m dinotrain train recipe=demo")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        unpack_missing(options.wheels, folder)
        if found := obstacles(options.wheels, folder):
            print(*found, sep="\n", file=sys.stderr)
            return 2
        search_path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH"), folder]))
        os.environ["PYTHONPATH"] = search_path
        with subprocess.Popen([sys.executable, *options.arguments]) as job:
            signal.signal(signal.SIGINT, signal.SIG_IGN)  # the job gets Ctrl-C too, and needs the folder while it saves
            signal.signal(signal.SIGTERM, lambda number, frame: job.send_signal(number))
        return job.returncode if job.returncode >= 0 else 128 - job.returncode


if __name__ == "__main__":
    sys.exit(main())
