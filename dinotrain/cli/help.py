"""The text that each command's `--help` ends with. The parser fills in the names in braces."""

TRAIN = """\
examples:
  dinotrain train recipe=demo
  dinotrain train recipe=dinov3_vits16 data.path=photos run.dir=runs/photos run.epochs=100
  dinotrain train recipe=continue init.weights=facebook/dinov2-small data.path=photos
  dinotrain train recipe=dinov3_distill distill.teacher=runs/large model=vit_b data.path=photos
  dinotrain train run.from=runs/photos/checkpoints/step_00002000 run.dir=runs/fork schedule.lr.peak=5e-4
  dinotrain train --multirun recipe=demo seed=0,1,2 run.dir=runs/seeds
  torchrun --nproc-per-node 8 -m dinotrain train recipe=dinov3_vitl16 data.path=imagenet/train eval.val=imagenet/val

common settings (--settings lists more, and --settings --all every one):
  recipe=NAME          {recipe}
  data.path=PATH       a folder of images, a list of paths, WebDataset shards, or a mixture
  run.dir=FOLDER       the run's folder; running the same command again resumes the run
  run.steps=N          the run's length, or give run.epochs=N; the warm-ups scale with it
  run.stop_at=N        save and stop after this step; the schedules do not change
  batch.size=N         the global batch size: images in one step, over all GPUs
  batch.micro=N        images in one forward pass; gradient accumulation makes up batch.size
  eval.val=PATH        labelled images to score during the run
  plugins=[FILE.py]    your own datasets, transforms, losses and loggers; ext.NAME.* are their settings
"""
CLUSTER = """\
examples:
  dinotrain {command} recipe=dinov3_7b cluster.nodes=32 data.path=/data/images
  dinotrain {command} recipe=dinov3_vitl16 cluster=a100 cluster.nodes=4 cluster.partition=gpu
  dinotrain {command} --config-dir ~/dinotrain-conf recipe=my_recipe cluster=my_site
  dinotrain launch embed model=runs/7b data.path=shards out=features cluster.nodes=4    # or any other command

common settings, besides those of `train` (--settings --all lists every one):
  cluster=NAME         {cluster}, or a profile of your own
  cluster.nodes=N      the number of nodes
  cluster.hours=H      the time limit of one job, after which it is requeued
  cluster.partition=P  passed on to SLURM, as are cluster.account and cluster.qos
  cluster.after=JOB    start only when that SLURM job has finished
"""
WATCH = """\
example:
  dinotrain {command} runs/photos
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

The command prints its estimates as overrides, which you can pass to `train` as shown.
"""
EMBED = """\
examples:
  dinotrain embed model=runs/photos data.path=photos out=features
  torchrun --nproc-per-node 8 -m dinotrain embed model=facebook/dinov2-small data.path=shards out=features patches=true

After an interruption, the same command writes the shards that are missing.
"""
EVAL = """\
examples:
  dinotrain eval task=knn model=runs/photos train=imagenet/train val=imagenet/val out=scores/knn
  dinotrain eval task=linear model=facebook/dinov2-small train=photos holdout=0.1 augment=false out=scores/linear
  dinotrain eval task=logistic model=runs/photos history=true train=photos holdout=0.2 out=runs/photos/scores
  dinotrain eval task=segmentation model=runs/photos train=ADEChallengeData2016 val=ADEChallengeData2016 out=scores/ade
  dinotrain launch eval task=knn model=runs/7b train=imagenet/train val=imagenet/val out=scores/7b cluster.nodes=2

tasks: knn, linear, logistic, fewshot, multilabel, regression, finetune, segmentation, depth, retrieval
After an interruption, the same command continues the evaluation.
"""
PREDICT = """\
examples:
  dinotrain eval task=logistic model=runs/photos train=labelled holdout=0.2 out=classifier
  dinotrain predict model=classifier data.path=photos out=predicted
  torchrun --nproc-per-node 8 -m dinotrain predict model=scores/ade data.path=shards out=segmented

After an interruption, the same command predicts the images that are missing.
"""
SEARCH = """\
examples:
  dinotrain embed model=runs/photos data.path=photos out=features
  dinotrain search model=runs/photos pool=features data.path=queries k=10 out=hits.csv
"""
VISUALIZE = """\
examples:
  dinotrain visualize task=attention model=facebook/dinov2-small data.path=photo.jpg
  dinotrain visualize task=pca model=runs/photos data.path=photos images=6 image_size=896
  dinotrain visualize task=similarity model=runs/photos data.path=photo.jpg point=[0.3,0.6] history=true
  dinotrain visualize task=neighbours model=runs/photos data.path=queries pool=photos
  dinotrain visualize task=batch recipe=dinov3_vits16 data.path=photos step=100    # takes every setting of `train`
"""
REPORT = """\
examples:
  dinotrain report runs/demo
  dinotrain report scores/linear
  dinotrain report runs/a runs/b out=compared.html
"""
EXPORT = """\
examples:
  dinotrain export model=runs/photos out=exported
  dinotrain export model=runs/7b/checkpoints/step_00200000 out=7b-timm format=timm dtype=bf16
  dinotrain export model=runs/photos out=for-official format=official_teacher
  dinotrain export model=classifier out=deployed format=onnx    # the `out` of an evaluation, with its head
"""
CURATE = """\
examples:
  dinotrain curate data.path=pool model=facebook/dinov2-small size=100000 out=curated
  dinotrain curate data.path=pool model=runs/7b size=1000000 seeds=birds seeds=cars exclude=imagenet/val \\
      curated=imagenet/train out=curated
  dinotrain train recipe=dinov3_vits16 data.path=curated

Each stage saves its work. After an interruption or a change of settings, only missing or changed stages run again.
"""
IMPORT = """\
examples:
  dinotrain import official/output out=runs/moved gpus=256 data.path=/data/shards    # DINOv3; the newest ckpt/N
  dinotrain import dino/checkpoint.pth out=runs/moved data.path=imagenet/train       # DINO or iBOT
  dinotrain import vitl14.yaml out=conf/recipe/mine.yaml gpus=96                     # only the settings, as a recipe
  dinotrain train run.dir=runs/moved

You may add overrides of `train`. They replace the settings that are translated from the official ones.
"""
