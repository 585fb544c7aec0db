"""`continue_radiology` on the axial slices of a real T1 volume, scored by the brain regions that each slice shows.

Volume and atlas are Debian's `mricron-data`: Colin27 (Holmes et al.) and AAL (Tzourio-Mazoyer et al.).

python -m benchmarks.quality.brain_slices OUT [KEY=VALUE ...]
"""

import sys
from pathlib import Path

import numpy as np

from dinotrain.cli.entry import main
from dinotrain.data.formats.containers import library

TEMPLATES = Path("/usr/share/mricron/templates")
_SLAB = 5  # neighbouring slices are alike, so they are held out together

if __name__ == "__main__":
    out, volume = Path(sys.argv[1]), TEMPLATES / "ch2.nii.gz"
    atlas = np.asarray(library("nibabel", "nifti").load(TEMPLATES / "aal.nii.gz").dataobj)
    regions = ("|".join(f"r{one}" for one in np.unique(plane) if one) for plane in np.moveaxis(atlas, 2, 0))
    out.mkdir(parents=True, exist_ok=True)
    rows = (f"{volume.name}#{place},{place // _SLAB},{names}\n" for place, names in enumerate(regions))
    (out / "slices.csv").write_text("slice,slab,regions\n" + "".join(rows))
    sizes = "crops.global_size=56", "crops.local_size=28", "crops.local_count=4", "batch.size=8", "run.steps=60"
    start = "recipe=continue_radiology", "init.weights=facebook/dinov2-small", f"data.path={volume}"
    table = f"data.table={out / 'slices.csv'}", "data.group=slab", "targets=[regions]", "holdout=0.3"
    scoring = "task=multilabel", f"model={out / 'run'}", "history=true", f"train={volume}", f"out={out / 'scores'}"
    status = main(["train", *start, *sizes, f"run.dir={out / 'run'}", *sys.argv[2:]])
    sys.exit(status or main(["eval", *scoring, *table]))
