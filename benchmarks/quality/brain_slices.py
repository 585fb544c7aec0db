"""Trains `continue_radiology` on the axial slices of a real T1 volume, and scores it on the brain regions in each.

Volume and atlas are Debian's `mricron-data`: Colin27 (Holmes et al.) and AAL (Tzourio-Mazoyer et al.).

python -m benchmarks.quality.brain_slices OUT [KEY=VALUE ...]
"""

import sys
from pathlib import Path

import numpy as np

from dinotrain.cli.entry import main
from dinotrain.data.formats.containers import library

TEMPLATES = Path("/usr/share/mricron/templates")
VOLUME = TEMPLATES / "ch2.nii.gz"
_SLAB = 5  # neighbouring slices are alike, so they are held out together
_SMALL_RUN = ("crops.global_size=56", "crops.local_size=28", "crops.local_count=4", "batch.size=8", "run.steps=60")


def write_table(path: Path) -> None:
    """Write a row for each slice, with its slab and the regions of the atlas that it shows."""
    atlas = np.asarray(library("nibabel", "nifti").load(TEMPLATES / "aal.nii.gz").dataobj)
    lines = ["slice,slab,regions\n"]
    for number, plane in enumerate(np.moveaxis(atlas, 2, 0)):
        regions = "|".join(f"r{region}" for region in np.unique(plane) if region)
        lines.append(f"{VOLUME.name}#{number},{number // _SLAB},{regions}\n")
    path.write_text("".join(lines))


def train_and_score(out: Path, overrides: list[str]) -> int:
    out.mkdir(parents=True, exist_ok=True)
    write_table(out / "slices.csv")
    start = ["recipe=continue_radiology", "init.weights=facebook/dinov2-small", f"data.path={VOLUME}"]
    if status := main(["train", *start, *_SMALL_RUN, f"run.dir={out / 'run'}", *overrides]):
        return status
    scoring = ["task=multilabel", f"model={out / 'run'}", "history=true", f"train={VOLUME}", f"out={out / 'scores'}"]
    labels = [f"data.table={out / 'slices.csv'}", "data.group=slab", "targets=[regions]", "holdout=0.3"]
    return main(["eval", *scoring, *labels])


if __name__ == "__main__":
    sys.exit(train_and_score(Path(sys.argv[1]), sys.argv[2:]))
