"""The plainest programs that do the jobs which need no model. Each imports only what it uses."""

import json
import random
from typing import Any

from benchmarks.speed.commands.case import Workload
from benchmarks.speed.commands.internals import private_module


def status(workload: Workload) -> None:
    import yaml

    settings = yaml.safe_load((workload.inputs / "run/config.yaml").read_text())
    last = json.loads((workload.inputs / "run/metrics.jsonl").read_text().splitlines()[-1])
    print(f"step {last['step']} of {settings['run']['steps']}, {last['images_per_s']} images/s")


def stop(workload: Workload) -> None:
    workload.out.touch()


def pack(workload: Workload) -> None:
    import io
    import tarfile

    paths = sorted(workload.inputs.glob("images/*/*.jpg"))
    random.shuffle(paths)
    with tarfile.open(workload.out, "w") as shard:
        for number, path in enumerate(paths):
            for suffix, data in {"jpg": path.read_bytes(), "cls": path.parent.name.encode()}.items():
                member = tarfile.TarInfo(f"{number:010d}.{suffix}")
                member.size = len(data)
                shard.addfile(member, io.BytesIO(data))


def index(workload: Workload) -> None:
    import tarfile

    places = {}
    for path in workload.inputs.glob("shards/*.tar"):
        with tarfile.open(path) as shard:
            places[path.name] = [(member.name, member.offset_data, member.size) for member in shard]
    workload.out.write_text(json.dumps(places))


def stats(workload: Workload) -> None:
    import numpy as np
    from PIL import Image

    means = []
    squares = []
    for path in workload.inputs.glob("images/*/*.jpg"):
        pixels = np.asarray(Image.open(path).convert("RGB")) / 255
        means.append(pixels.mean((0, 1)))
        squares.append(np.square(pixels).mean((0, 1)))
    mean = np.mean(means, 0)
    print(mean, np.sqrt(np.mean(squares, 0) - mean**2))


def report(workload: Workload) -> None:
    """Draw a curve for each metric, from about 400 evenly spaced records."""
    with (workload.inputs / "run/metrics.jsonl").open() as file:
        records = [json.loads(line) for line in file]
    shown = records[:: max(len(records) // 400, 1)]
    with workload.out.open("w") as page:
        for name in records[0]:
            points = " ".join(f"{record['step']},{record[name]:.4g}" for record in shown)
            page.write(f'<h2>{name}</h2><svg><polyline points="{points}"/></svg>')


def load_config(workload: Workload) -> None:
    """Hydra composes the same files into the same dataclasses, and checks only their types."""
    from hydra import compose, initialize_config_module
    from omegaconf import OmegaConf

    private_module("config.composition")  # Importing it registers the schema.
    for seed in range(workload.size):
        with initialize_config_module("dinotrain.conf", version_base="1.3"):
            OmegaConf.to_object(compose("train", ["recipe@_global_=demo", f"seed={seed}"]))


def register(workload: Workload) -> None:
    from dataclasses import dataclass

    registry = {}
    for number in range(workload.size):

        @dataclass
        class Dim:
            share: float = 0.5

        registry[f"dim{number}"] = Dim


def load_features(workload: Workload) -> Any:
    import numpy as np

    folder = workload.inputs / "features"
    return [np.load(folder / f"{kind}-000000.npy") for kind in ("cls", "keys", "labels")]
