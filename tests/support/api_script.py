"""Two calls of `fit` in one process: python -m tests.support.api_script own|ours FOLDER OVERRIDES"""

import sys

import torch
import torch.distributed as dist

import dinotrain

if __name__ == "__main__":
    whose, folder, *overrides = sys.argv[1:]
    if whose == "own":
        dist.init_process_group("gloo")
    group = dist.group.WORLD
    try:
        dinotrain.fit(dinotrain.load_config(*overrides, f"run.dir={folder}", "data.path=nowhere"))
    except dinotrain.UserError:
        print("refused")
    dinotrain.fit(dinotrain.load_config(*overrides, f"run.dir={folder}", "run.stop_at=3"))
    run = dinotrain.fit(dinotrain.load_config(f"run.dir={folder}"))
    assert "top1" in dinotrain.evaluate(
        model=run, train=dinotrain.load_config(*overrides).data.path, holdout=0.3, out=run / "knn"
    )
    assert dist.group.WORLD is group
    if whose == "own":
        dist.all_reduce(total := torch.ones(1))
        assert total == dist.get_world_size()
        dist.destroy_process_group()
