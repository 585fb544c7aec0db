"""A stage's folder, and its units of work. Ranks take units in turn, and one that is done is not done again."""

import hashlib
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from dinotrain.data.sampling.randomness import Purpose, generator
from dinotrain.distributed.calls import on_all_ranks, on_main_rank, on_main_rank_patiently
from dinotrain.distributed.ranks import group_rank, group_world_size, is_main
from dinotrain.inference.embed import save_array
from dinotrain.utils.files import remove_folder
from dinotrain.utils.processes import progress

# Settings that came later stay out of a folder's name at these values, so that they discard no finished work.
_AS_AT_FIRST = r", (hierarchies=1|sampling=None|recall=0\.0)(?=[,)])"


@dataclass(frozen=True)
class Work:
    folder: Path
    seed: int
    device: torch.device

    def stage(self, name: str, *inputs: object) -> "Work":
        """Its folder is named by all that it depends on; those of other inputs are removed."""
        described = re.sub(_AS_AT_FIRST, "", repr((self.seed, *inputs)))
        folder = self.folder / f"{name}-{hashlib.sha256(described.encode()).hexdigest()[:12]}"

        def prepare() -> None:
            for other in set(self.folder.glob(f"{name}-{'[0-9a-f]' * 12}")) - {folder}:
                remove_folder(other)
            folder.mkdir(parents=True, exist_ok=True)

        on_main_rank(prepare)
        return Work(folder, self.seed, self.device)

    def within(self, name: str) -> "Work":
        (self.folder / name).mkdir(exist_ok=True)
        return Work(self.folder / name, self.seed, self.device)

    def rng(self, *place: int) -> np.random.Generator:
        return generator(self.seed, Purpose.CURATION, *place)

    def units(self, name: str, count: int, make: Callable[[int], np.ndarray]) -> list[Path]:
        """Every rank calls it. Returns the files of all results."""
        paths = [self.folder / f"{name}-{number}.npy" for number in range(count)]

        def work() -> None:
            own = [number for number in range(group_rank(), count, group_world_size()) if not paths[number].exists()]
            for number in progress(own, f"{self.folder.name.partition('-')[0]}: {name}", " parts", show=is_main()):
                save_array(paths[number], make(number))

        on_all_ranks(work)
        return paths

    def once(self, name: str, make: Callable[[], np.ndarray]) -> np.ndarray:
        """Made by the main rank, and mapped from the disk by all."""
        path = self.folder / f"{name}.npy"
        on_main_rank_patiently(lambda: None if path.exists() else save_array(path, make()))
        return np.load(path, mmap_mode="r")


def loaded(paths: list[Path]) -> Iterator[np.ndarray]:
    return map(np.load, paths)
