"""The examples that each command's `--help` ends with."""

TRAIN = """\
examples:
  dinotrain train recipe=demo
  dinotrain train recipe=dinov3_vits16 data.path=photos run.dir=runs/photos run.epochs=100
  dinotrain train recipe=continue init.weights=facebook/dinov2-small data.path=photos
  dinotrain train recipe=dinov3_distill distill.teacher=runs/large model=vit_b data.path=photos
  torchrun --nproc-per-node 8 -m dinotrain train recipe=dinov3_vitl16 data.path=imagenet/train eval.val=imagenet/val

common settings (--settings lists all):
  recipe=NAME          {recipe}
  data.path=PATH       a folder of images, a list of paths, WebDataset shards, or a mixture
  run.dir=FOLDER       where the run is kept; the same command again resumes it
  run.steps=N          or run.epochs=N; warm-ups scale with it
  run.stop_at=N        save and stop there, with the schedules unchanged
  batch.size=N         images in a step
  batch.micro=N        images in a forward pass
  eval.val=PATH        labelled images to score with k-NN during the run
"""
CLUSTER = """\
examples:
  dinotrain {command} recipe=dinov3_7b cluster.nodes=32 data.path=/data/images
  dinotrain {command} recipe=dinov3_vitl16 cluster=a100 cluster.nodes=4 cluster.partition=gpu
  dinotrain {command} --config-dir ~/dinotrain-conf recipe=my_recipe cluster=my_site

common settings, beside those of `train` (--settings lists all):
  cluster=NAME         {cluster}, or a profile of your own
  cluster.nodes=N      also cluster.partition, cluster.account, cluster.qos and cluster.hours
"""
PACK = """\
examples:
  dinotrain pack data.path=photos out=shards
  dinotrain pack data.path=list.csv out=shards shorter_side=512 images_per_shard=10000 workers=32

After an interruption, the same command writes the shards that are missing.
"""
INDEX = """\
examples:
  dinotrain index data.path=shards
  dinotrain index 'data.path=https://example.org/shards/{{00000..00999}}.tar'

Training indexes new shards itself. Use this to do it beforehand, or after shards were changed or removed on purpose.
"""
STATS = """\
example:
  dinotrain train recipe=dinov3_vits16 data.path=tiles $(dinotrain stats data.path=tiles)
"""
VISUALIZE = """\
examples:
  dinotrain visualize recipe=demo
  dinotrain visualize recipe=dinov3_vits16 data.path=photos out=batch.png step=100 images=4

It also takes every setting of `train`.
"""
EXPORT = """\
examples:
  dinotrain export model=runs/photos out=exported
  dinotrain export model=runs/7b/checkpoints/step_00200000 out=7b-timm format=timm dtype=bf16
"""
