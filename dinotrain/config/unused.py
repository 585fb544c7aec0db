"""Typed training settings that the other settings leave without effect.

They are not refused, because one list of overrides often serves several recipes.
"""

from collections.abc import Iterator, Sequence

from dinotrain.config.fields import as_typed, leaves, walk
from dinotrain.config.schema.schedule import Duration, Schedule
from dinotrain.config.schema.training import Config

_FOR_SLURM = ("partition", "account", "qos", "constraint", "mail", "mail_on", "sbatch", "hours", "memory_gib")


def without_effect(config: Config, words: Sequence[str], is_launched: bool) -> list[str]:
    """A notice for each cause."""
    typed, notices = list(dict.fromkeys(word.lstrip("+").partition("=")[0] for word in words)), []
    for cause, keys in (*_of_the_job(config, is_launched), *(() if config.students else _of_a_student(config))):
        if idle := [one for one in typed if any(f"{one}.".startswith(f"{key}.") for key in keys)]:
            notices.append(f"{', '.join(idle)} {'has' if len(idle) == 1 else 'have'} no effect {cause}")
            typed = [one for one in typed if one not in idle]
    return notices


def _of_the_job(config: Config, is_launched: bool) -> Iterator[tuple[str, list[str]]]:
    cluster, crops = config.cluster, config.crops
    if not is_launched:
        site = [f"cluster.{key}" for key, _, _ in leaves(cluster) if key not in ("data", "nodes")]
        yield "without `launch`", site
    if cluster.launcher == "local":
        yield "without SLURM", [f"cluster.{name}" for name in (*_FOR_SLURM, "cpus_per_rank", "max_crashes")]
    if not cluster.mail:
        yield "without cluster.mail", ["cluster.mail_on"]
    if cluster.data != config.data.path:
        yield f"beside data.path={config.data.path}", ["cluster.data"]
    if not crops.local_count:
        yield "with crops.local_count=0", ["crops.local_size", "crops.local_area", "schedule.local_weight"]
    if crops.sizes:
        yield "beside crops.sizes", ["crops.local_size"]
    if not config.colour.jitter:
        yield "with colour.jitter=0", [f"colour.{name}" for name in ("brightness", "contrast", "saturation", "hue")]
    if not any(config.colour.blur):
        yield f"with colour.blur={as_typed(config.colour.blur)}", ["colour.blur_kernel", "colour.blur_sigma"]
    if config.data.standardise:
        yield "with data.standardise=true", ["data.mean", "data.std"]
    if not config.distill.teacher:
        yield "without distill.teacher", ["distill.head_training"]
    if not config.students:
        yield "without students", ["distill.ranks"]
    if config.eval.val:
        yield "beside eval.val", ["eval.holdout"]
    if config.checkpoint.keep is None:
        yield "with checkpoint.keep=null, which keeps all", ["checkpoint.keep_spikes"]
    if config.run.steps and any(step > config.run.steps for step in config.log.profile_steps):
        yield f"after the run's last step, {config.run.steps}", ["log.profile_steps"]


def _of_a_student(config: Config) -> Iterator[tuple[str, list[str]]]:
    model, loss, mode = config.model, config.loss, config.heads.patch_mode
    cause = f"with model.position={model.position}" if model.has_attention else f"with model.kind={model.kind}"
    yield cause, [f"model.{key}" for key, _, _ in leaves(model) if not model.uses(key)]
    if model.ffn == "mlp":
        yield "with model.ffn=mlp", ["model.ffn_align"]
    if not model.drop_path:
        yield "with model.drop_path=0", ["model.drop_path_kind"]
    if mode != "separate":
        patches = ["masks", "loss.ibot_weight", "loss.centre_patches", "schedule.patch_temperature"]
        yield f"with heads.patch_mode={mode}", ["heads.patch", *patches * (mode == "none")]
    others = {"sinkhorn": ["loss.centre_momentum", "loss.centre_patches"], "centering": ["loss.sinkhorn_rounds"]}
    yield f"with loss.targets={loss.targets}", others[loss.targets]
    if config.distill.loss == "features":
        sizes = [f"heads.{head}.{size}" for head in ("cls", "patch") for size in ("hidden", "prototypes")]
        targets = ["loss.sinkhorn_rounds", "loss.student_temperature", "schedule.temperature", "schedule.freeze"]
        yield "with distill.loss=features", [*sizes, *targets, "schedule.patch_temperature", "distill.head_training"]
    if not loss.spreads:
        yield "with loss.koleo_weight=0", ["loss.koleo_group"]
    if not loss.kde_weight:
        yield "with loss.kde_weight=0", ["loss.kde_kappa"]
    if not config.adapt.lora_rank:
        yield "without adapt.lora_rank", ["adapt.lora_alpha", "adapt.lora_layers"]
    if not (config.adapt.freezes or _lasts(config.schedule.backbone_freeze)):
        yield "where the whole backbone learns from the start", ["adapt.patch_embed"]
    if config.optim.name != "adamw":
        yield f"with optim.name={config.optim.name}", ["optim.eps", *["optim.betas"] * (config.optim.name != "sgd")]
    if config.optim.clip is None:
        yield "with optim.clip=null", ["optim.clip_scope"]
    if not config.init.weights:
        yield "without init.weights", ["init.carry", "init.resize_table"]
    if not model.has_table:
        yield "without a position table", ["init.resize_table"]
    if not _lasts(config.schedule.backbone_freeze):
        yield "without schedule.backbone_freeze", ["schedule.head_lr"]
    weights = {f"ext.{name}.weight": weight for name, weight in config.loss_weights.items()}
    for key, value in ({key: value for key, value, _ in walk(config)} | weights).items():
        if isinstance(value, Schedule) and not _lasts(value.warmup):
            yield f"without {key}.warmup", [f"{key}.start"]
        if isinstance(value, Schedule) and value.end is None:
            yield f"without {key}.end", [f"{key}.decay"]
        if isinstance(value, Duration) and value.share is None:
            yield f"without {key}.share", [f"{key}.most_steps"]


def _lasts(duration: Duration) -> bool:
    return bool(duration.steps or duration.epochs or duration.share)
