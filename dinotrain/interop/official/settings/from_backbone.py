"""Translates the `student` section of DINOv2's and DINOv3's settings, which describes the backbone."""

from dinotrain.interop.official.settings.equivalents import CONVNEXTS, SAME_IN_V2, SAME_IN_V3, SWIGLU_ALIGN, VITS
from dinotrain.interop.official.settings.translation import Translation
from dinotrain.interop.trainer_folder import NORM_EPS

_STARTING_WEIGHTS_KEYS = ("student.pretrained_weights", "student.resume_from_teacher_chkpt")
_ROPE_AUGMENTATIONS = {"rescale": 1.0, "jitter": 1.0, "shift": 0.0}  # each with our value for the official null


def carry_backbone(translation: Translation, version: int) -> None:
    if translation["student.arch"] in CONVNEXTS:
        _carry_convnext(translation)
        return
    _carry_vit(translation, version)
    if version == 3:
        translation.copy(SAME_IN_V3)
        _carry_norm_layer(translation)
        _carry_rope(translation)
    else:
        translation.copy(SAME_IN_V2)


def _carry_convnext(translation: Translation) -> None:
    size = CONVNEXTS[translation["student.arch"]]
    settings = {
        "model.kind": "convnext",
        "model.dim": size.dim,
        "model.stages": size.stages,
        "model.drop_path": 0.0,
        "model.mask_token": False,
    }
    translation.carry("student.arch", settings)
    del translation.outcomes["student.drop_path_rate"]  # it was copied before the architecture was known
    vit_keys = [key for key in translation.defaults if key.startswith("student.") and key not in _STARTING_WEIGHTS_KEYS]
    translation.mark_unused(*vit_keys, why="a ConvNeXt ignores it")


def _carry_vit(translation: Translation, version: int) -> None:
    size = VITS.get(translation["student.arch"])
    sizes = size._asdict() if size else {}  # for an unofficial name, the tensors or the user tell them
    translation.carry("student.arch", {f"model.{name}": value for name, value in sizes.items()})

    ffn_layer = translation["student.ffn_layer"]
    if ffn_layer == "mlp":
        translation.carry("student.ffn_layer", {"model.ffn": "mlp"})
    else:
        translation.carry("student.ffn_layer", {"model.ffn": "swiglu", "model.ffn_align": SWIGLU_ALIGN[ffn_layer]})
    translation.carry("student.layerscale", {"model.layer_scale": translation["student.layerscale"] or None})

    if not translation["student.qkv_bias"]:
        qkv_bias = "none"
    elif translation["student.mask_k_bias"]:
        qkv_bias = "masked_key"
    else:
        qkv_bias = "full"
    bias_keys = ["student.qkv_bias", "student.mask_k_bias"] if version == 3 else ["student.qkv_bias"]
    translation.carry(bias_keys, {"model.qkv_bias": qkv_bias})
    translation.expect({"student.proj_bias": True, "student.ffn_bias": True})


def _carry_norm_layer(translation: Translation) -> None:
    norm_layer = translation["student.norm_layer"]
    if norm_layer in NORM_EPS:
        translation.carry("student.norm_layer", {"model.norm_eps": NORM_EPS[norm_layer]})
    else:
        translation.mark_unsupported("student.norm_layer", "here it is always LayerNorm")


def _carry_rope(translation: Translation) -> None:
    if not translation.ours["model.rope_base"]:  # it is null if the run states its periods instead
        translation.ours["model.rope_base"] = 100.0
    for name, off_value in _ROPE_AUGMENTATIONS.items():
        key = f"student.pos_embed_rope_{name}_coords"
        translation.carry(key, {f"model.rope_{name}": translation[key] or off_value})
    translation.mark_unused(
        "student.pos_embed_rope_normalize_coords", why="on square crops; for other images it is `separate` here"
    )
