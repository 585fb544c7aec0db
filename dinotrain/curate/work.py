"""Keeps curation's intermediate results on the disk, so that ranks can share the work and a stopped job resumes."""

import hashlib
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from enum import IntEnum
from pathlib import Path

import numpy as np
import torch

from dinotrain.data.sampling.randomness import Purpose, generator
from dinotrain.distributed.calls import on_all_ranks, on_main_rank, on_main_rank_patiently
from dinotrain.distributed.ranks import group_rank, group_world_size, is_main
from dinotrain.inference.embeddings.folder import save_array
from dinotrain.utils.files import remove_folder
from dinotrain.utils.terminal import progress

# These settings were added after the first release. At the values that give its behaviour they are left out of a
# stage's hash, so that work which that release finished is still found.
_ADDED_SETTINGS = r", (hierarchies=1|sampling=None|recall=0\.0)(?=[,)])"
_DIGEST_LENGTH = 12


class Stream(IntEnum):
    """Gives each random choice its own generator. The numbers decide the selection, so they must not change."""

    PARTITION = 0
    KMEANS = 1
    QUOTAS = 2
    RETRIEVAL = 3
    UPPER_LEVEL_SEEDS = 4
    FIRST_LEVEL_SEEDS = 5
    RECALL_SAMPLE = 5  # shares a number with the line above, which another stage uses
    MERGING = 6
    HERDING = 7


@dataclass(frozen=True)
class Work:
    """A folder of cached arrays, with the seed and the device that compute them."""

    folder: Path
    seed: int
    device: torch.device

    def stage_folder(self, name: str, *inputs: object) -> Path:
        """Return the path of a subfolder that is named by a hash of the seed and `inputs`."""
        description = re.sub(_ADDED_SETTINGS, "", repr((self.seed, *inputs)))
        digest = hashlib.sha256(description.encode()).hexdigest()[:_DIGEST_LENGTH]
        return self.folder / f"{name}-{digest}"

    def stage(self, name: str, *inputs: object) -> "Work":
        """Create the `stage_folder`, and return the work that is kept there. Delete those of other inputs."""
        folder = self.stage_folder(name, *inputs)

        def prepare() -> None:
            for other in list(self.folder.glob(name + "-" + "[0-9a-f]" * _DIGEST_LENGTH)):
                if other != folder:
                    remove_folder(other)
            folder.mkdir(parents=True, exist_ok=True)

        on_main_rank(prepare)
        return Work(folder, self.seed, self.device)

    def within(self, name: str) -> "Work":
        """Create the subfolder `name`, and return the work that is kept there."""
        (self.folder / name).mkdir(exist_ok=True)
        return Work(self.folder / name, self.seed, self.device)

    def rng(self, stream: Stream, *keys: int) -> np.random.Generator:
        return generator(self.seed, Purpose.CURATION, int(stream), *keys)

    def compute_parts(self, name: str, count: int, compute: Callable[[int], np.ndarray]) -> list[Path]:
        """Save `compute(part)` for each part that is not on the disk yet, and return the files of all parts.

        Every rank must call this. The ranks take the parts in turn.
        """
        paths = [self.folder / f"{name}-{part}.npy" for part in range(count)]
        stage_name = self.folder.name.partition("-")[0]

        def compute_share() -> None:
            share = range(group_rank(), count, group_world_size())
            missing = [part for part in share if not paths[part].exists()]
            for part in progress(missing, f"{stage_name}: {name}", " parts", show=is_main()):
                save_array(paths[part], compute(part))

        on_all_ranks(compute_share)
        return paths

    def compute_once(self, name: str, compute: Callable[[], np.ndarray]) -> np.ndarray:
        """Save `compute()` on the main rank unless it is on the disk already. Every rank gets a memory map of it."""
        path = self.folder / f"{name}.npy"

        def save_if_missing() -> None:
            if not path.exists():
                save_array(path, compute())

        on_main_rank_patiently(save_if_missing)
        return np.load(path, mmap_mode="r")


def load_parts(paths: list[Path]) -> Iterator[np.ndarray]:
    """Load the results of `Work.compute_parts`, one at a time."""
    return map(np.load, paths)
