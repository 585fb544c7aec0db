"""Translates DINOv3's settings for Gram anchoring."""

from dinotrain.interop.official.settings.from_schedules import carry_loss_weight_curve, length_in_steps
from dinotrain.interop.official.settings.translation import Translation

# DINOv3 has these settings and we do not. We always behave as with these values.
_FIXED = {
    "gram.ema_teacher": False,
    "gram.normalized": True,
    "gram.img_level": True,
    "gram.tokens_used": "all",
    "gram.remove_neg": False,
    "gram.remove_only_teacher_neg": False,
    "gram.global_teacher_resize_antialias": False,
    "gram.global_teacher_resize_method": "bicubic",
    "crops.gram_teacher_no_distortions": True,
}


def names_gram_checkpoint(translation: Translation) -> bool:
    return translation["gram.ckpt"] not in (None, "", "ignore")


def carry_gram(translation: Translation, steps_done: int | None) -> None:
    """`steps_done` is None for a run that has not started."""
    if not translation["gram.use_loss"]:
        crop_keys = ("crops.gram_teacher_crops_size", "crops.gram_teacher_no_distortions")
        translation.mark_unused("gram.", *crop_keys, why="the Gram term is off")
        return
    translation.expect(_FIXED)
    if "crops.sizes" not in translation.ours:
        crop_size = translation["crops.gram_teacher_crops_size"] or translation["crops.global_crops_size"]
        translation.carry("crops.gram_teacher_crops_size", {"gram.crop_size": crop_size})
    translation.copy({"gram.update_frequency": "gram.refresh_every", "gram.it_first_update": "gram.first_refresh"})
    refreshes = translation["gram.max_updates"] if translation["gram.rep_update"] else 0
    translation.carry(["gram.rep_update", "gram.max_updates"], {"gram.max_refreshes": refreshes})
    _carry_weight(translation)
    _carry_teacher(translation, steps_done)


def _carry_weight(translation: Translation) -> None:
    if "gram.loss_weight_schedule.peak" in translation.given:
        carry_loss_weight_curve(translation, "gram.loss_weight_schedule", "schedule.gram_weight", "gram.use_loss")
    else:
        weight = translation["gram.loss_weight"]
        translation.carry(["gram.use_loss", "gram.loss_weight"], {"schedule.gram_weight.peak": weight})
    translation.mark_unused("gram.loss_weight", "gram.loss_weight_schedule")


def _carry_teacher(translation: Translation, steps_done: int | None) -> None:
    copy_step = translation["gram.it_load_ema_teacher"]  # at this step, the EMA model is copied to the Gram teacher
    if copy_step >= max(steps_done or 0, 1):
        _carry_future_copy(translation, copy_step)
    elif steps_done is None and names_gram_checkpoint(translation):
        translation.copy({"gram.ckpt": "gram.weights"})
    why = "" if steps_done is None else "the checkpoint has the Gram teacher"
    translation.mark_unused("gram.ckpt", "gram.it_load_ema_teacher", why=why)


def _carry_future_copy(translation: Translation, copy_step: int) -> None:
    """Our Gram term begins at the copy, and its schedule counts from there. The official one counts from step 0."""
    ours = translation.ours
    warmup = 0
    if "schedule.gram_weight.start" in ours:
        warmup = length_in_steps(translation, "gram.loss_weight_schedule.warmup_epochs")
    translation.carry(
        "gram.it_load_ema_teacher",
        {"gram.start_step": copy_step, "schedule.gram_weight.warmup.steps": max(warmup - copy_step, 0)},
    )
    is_zero_until_copy = (
        warmup >= copy_step and not ours["schedule.gram_weight.start"] and not ours["schedule.gram_weight.peak"]
    )
    if not is_zero_until_copy:
        translation.mark_unsupported(
            "gram.it_load_ema_teacher", "here the Gram term and its schedule begin only with that copy"
        )
