"""Which runs each claim compares, and by which scores.

In a command, `{name}` is the folder of that run or of those images, and `{out}` and `{seed}` are its own.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple


class Run(NamedTuple):
    command: str
    scores: Sequence[str] = ("knn",)
    is_shared: bool = False  # one serves all seeds, as a teacher does


class Claim(NamedTuple):
    text: str
    arms: Sequence[str]  # the runs that it compares
    figures: Sequence[str]


CLAIMS = {
    "collapse": Claim(
        "Centering and sharpening prevent collapse",
        ("dino", "no_centering", "no_sharpening"),
        ("knn", "teacher_entropy_cls", "target_information_cls", "alarm"),
    ),
    "local": Claim(
        "Local crops help, and the EMA teacher leads its student",
        ("base", "no_local"),
        ("midway_knn", "midway_student_knn", "knn", "student_knn"),
    ),
    "masks": Claim("Masked patches help dense features", ("base", "no_masks"), ("dense_miou", "knn")),
    "koleo": Claim("KoLeo spreads features", ("base", "no_koleo"), ("retrieval", "feature_rank")),
    "highres": Claim(
        "A short high-resolution stage gives most of the gain of training there",
        ("low", "low_then_high", "high"),
        ("high_knn", "tflop"),
    ),
    "distill": Claim(
        "A distilled student beats the same student from scratch",
        ("teacher", "scratch", "distilled", "matched"),
        ("knn", "linear", "tflop"),
    ),
    "gram": Claim(
        "Gram anchoring repairs dense features that have decayed",
        ("long", "unanchored", "anchored"),
        ("first_patch_locality", "patch_locality", "cls_patch_similarity", "first_dense_miou", "dense_miou", "knn"),
    ),
    "curation": Claim(
        "Curated data beats a random subset of the same size", ("on_random", "on_curated"), ("balanced_knn",)
    ),
}


def scores_of(view: str, high: int, linear: str, midway: int, overlap: str = "") -> dict[str, tuple[str, str]]:
    """For each score, the overrides of `dinotrain eval` and the key of the figure in its results."""
    sets = f"train={{bank}} val={{scored}} {overlap}".strip()
    knn = f"task=knn {sets} k=[20] bootstrap=0 {view}"
    earlier = f"{knn} model={{out}}/checkpoints/step_{midway:08d}"
    return {
        "knn": (knn, "accuracy"),
        "balanced_knn": (knn, "balanced_accuracy"),
        "student_knn": (f"{knn} network=student", "accuracy"),
        "midway_knn": (earlier, "accuracy"),
        "midway_student_knn": (f"{earlier} network=student", "accuracy"),
        "high_knn": (f"{knn} image_size={high}", "accuracy"),
        "linear": (f"task=linear {sets} {linear} {view}", "best.top1"),  # as published
        "retrieval": (f"task=retrieval val={{scored}} {view}", "mAP"),
    }


def _runs(recipe: str, own: Mapping[str, str]) -> dict[str, Run]:
    """`own` has the overrides that differ between the scales."""
    train = f"{recipe} {own['budget']}"
    dino = f"{train} {own['dino']} loss.targets=centering heads.patch_mode=none"
    stage = "train data.path={images}"
    teacher_and_student = ("midway_knn", "midway_student_knn", "knn", "student_knn")
    after_long = f"{stage} eval.dense={{dense}} recipe=gram init.weights={{long}} {own['gram']}"
    student = f"{stage} {own['student']}"
    return {
        "base": Run(f"{train} eval.dense={{dense}}", (*teacher_and_student, "retrieval")),
        "dino": Run(dino),
        "no_centering": Run(f"{dino} loss.centre_momentum=1"),
        "no_sharpening": Run(f"{dino} schedule.temperature.start=0.1 schedule.temperature.peak=0.1"),
        "no_local": Run(f"{train} crops.local_count=0", teacher_and_student),
        "no_masks": Run(f"{train} eval.dense={{dense}} heads.patch_mode=none"),
        "no_koleo": Run(f"{train} loss.koleo_weight=0", ("retrieval",)),
        "low": Run(f"{train} {own['low']}", ("high_knn",)),
        "high": Run(f"{train} {own['high']}", ("high_knn",)),
        "low_then_high": Run(
            f"{train} {own['high']} init.weights={{low}} init.carry=teacher {own['finish']}", ("high_knn",)
        ),
        "teacher": Run(f"{recipe} {own['teacher']}", ("knn", "linear"), is_shared=True),
        "scratch": Run(student, ("knn", "linear")),
        "distilled": Run(f"{student} distill.teacher={{teacher}}", ("knn", "linear")),
        "matched": Run(
            f"{student} distill.teacher={{teacher}} distill.loss=features crops.local_count=0 masks.share=1 "
            "masks.ratio=[1,1] loss.koleo_weight=0",
            ("knn", "linear"),
        ),
        "long": Run(f"{train} eval.dense={{dense}} {own['long']}"),
        "anchored": Run(f"{after_long} {own['anchor']}"),
        "unanchored": Run(f"{after_long} schedule.gram_weight.end=0 gram.refresh_every=10000"),
        "curated": Run(f"curate data.path={{pool}} model={{teacher}} duplicates.remove=false {own['curated']}", ()),
        "on_curated": Run(train.replace("{images}", "{curated}"), ("balanced_knn",)),
        "on_random": Run(train.replace("{images}", "{random}"), ("balanced_knn",)),
    }


class Scale(NamedTuple):
    runs: dict[str, Run]
    scores: dict[str, tuple[str, str]]
    subset: int  # the size of the curated selection, and of the random one


_DEMO = (  # with more patches than the demo has, for the dense probe and the local crops
    "recipe=demo model=vit_demo model.patch_size=7 crops.local_area=[0.2,0.6] optim.patch_embed_lr=0.2 "
    "log.report=false eval.holdout=0"
)
# So small a model's patches do not decay by themselves.
_DECAY = "plugins=benchmarks/quality/reproduce/decay.py ext.decay.weight=1 eval.every=100"
SCALES = {
    "cpu": Scale(
        _runs(
            f"train {_DEMO} data.path={{images}}",
            {
                "budget": "run.steps=600 eval.every=300 checkpoint.every=300",
                # Without KoLeo and unit prototypes, so small a model collapses even with both remedies.
                "dino": "run.steps=300 health.collapse_steps=100 heads.cls.last_layer=unit",
                "low": "crops.global_size=14 crops.local_size=7",
                "high": "crops.global_size=28",
                "finish": "run.steps=100 schedule.lr.peak=5e-4",
                "teacher": "run.steps=4000 schedule.momentum.peak=0.98 eval.every=4000",
                "student": f"{_DEMO} run.steps=300",
                "long": f"{_DECAY} init.weights={{teacher}} init.carry=teacher run.steps=300 schedule.lr.peak=1e-3 "
                "schedule.lr.end=null schedule.momentum.end=null",
                "gram": f"{_DECAY} run.steps=200 schedule.lr_scaling=none schedule.lr.peak=1e-3 optim.layer_decay=1 "
                "schedule.momentum.peak=0.95 schedule.temperature.peak=0.04 eval.crop_share=1",
                "anchor": "gram.weights={teacher} gram.max_refreshes=0 gram.crop_size=28 schedule.gram_weight.end=20",
                "curated": "size=1000 crop_share=1",
            },
        ),
        scores_of("crop_share=1 max_train=6000", 28, "augment=false", 300),
        1000,
    ),
    # ViT-L/16 on ImageNet-1k, as in the ablations of DINOv2.
    "imagenet": Scale(
        _runs(
            "train recipe=dinov3_vitl16 data.path={images}",
            {
                "budget": "checkpoint.keep_every=50000",
                "dino": "model=vit_s loss.koleo_weight=0",
                "low": "crops.global_size=224",
                "high": "crops.global_size=416",
                "finish": "run.steps=10000 schedule.lr.peak=4e-4",
                "teacher": "run.steps=625000",
                "student": "recipe=dinov3_vitl16 model=vit_s model.drop_path=0",
                "long": "run.steps=1000000 schedule.lr.peak=2e-4 schedule.lr.end=null schedule.momentum.end=null",
                "gram": "run.steps=30000",
                "anchor": "gram.refresh_every=10000",
                "curated": "size=1281167",
            },
        ),
        scores_of("", 416, "", 50_000, "overlap=drop"),  # in case its splits share images
        1_281_167,
    ),
}
