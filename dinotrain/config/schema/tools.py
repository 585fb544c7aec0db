"""The settings of the commands that need no recipe."""

from dataclasses import KW_ONLY, dataclass
from typing import Any

from dinotrain.config.fields import MAX_BATCH, MAX_STEPS, MAX_WORKERS, setting
from dinotrain.config.network import NETWORK_HELP
from dinotrain.config.schema.data import EXT_HELP, PLUGINS_HELP, SourceConfig


@dataclass
class NoSettings:
    """For `status` and `stop`, which take only run folders."""


@dataclass(kw_only=True)
class PluginSettings:
    """For a command that reads images, which may come from a dataset plug-in."""

    plugins: list[str] = setting([], PLUGINS_HELP, is_text=True)
    ext: dict[str, Any] = setting({}, EXT_HELP)


@dataclass
class IndexSettings(PluginSettings):
    data: SourceConfig = setting(SourceConfig(), "The images.")
    workers: int | None = setting(None, "Number of processes; null: one for each core.", least=1, most=MAX_WORKERS)


@dataclass
class PackSettings(IndexSettings):
    out: str = setting("", "The folder for the shards.", is_path=True, required=True)
    images_per_shard: int = setting(5000, "Images in each shard but the last.", least=1, most=10**9)
    shorter_side: int | None = setting(
        None,
        "Scale larger images down to this shorter side; null: the files are copied unchanged.",
        least=1,
        most=10**6,
    )
    quality: int = setting(95, "JPEG quality of the JPEG and WebP images that are scaled down.", least=1, most=100)
    seed: int = setting(0, "Seed of the shuffle.", least=0, below=2**63)
    keep_names: bool = setting(False, "Keep names of files, folders and classes that hold a patient's id.")


@dataclass
class StatsSettings(IndexSettings):
    images: int = setting(2000, "At most this many images are read.", least=1)
    channels: int | None = setting(None, "Channels to read; null: as many as the images have.", least=1, most=4096)


@dataclass
class BatchPictureSettings:
    task: str = setting("batch", "What to draw.", choices=("batch",))
    out: str = setting("batch.png", "The picture to write.", is_path=True)
    step: int = setting(1, "The step whose batch is shown, counted from 1.", least=1, most=MAX_STEPS)
    images: int = setting(8, "Number of images to show, one in each row.", least=1, most=256)


@dataclass
class ImportSettings:
    out: str = setting("", "The run folder to write; for a YAML alone, the recipe's file.", is_path=True, required=True)
    gpus: int | None = setting(None, "Number of GPUs that the official run had.", least=1, most=MAX_BATCH)
    accept: list[str] = setting(
        [], "Unsupported official settings to go on without, although the result may change.", is_text=True
    )
    version: int | None = setting(
        None, "Whether a YAML file that does not show it belongs to DINOv2 or DINOv3.", least=2, most=3
    )


MODEL_HELP = "A run folder, a checkpoint, an exported folder, a file of weights or a Hugging Face id."
BACKBONE_HELP = "Where the backbone of the head in `model` is now; null: where `eval` found it."


@dataclass
class ModelSettings:
    model: str = setting("", MODEL_HELP, is_path=True, takes_url=True, required=True)
    network: str = setting("teacher", NETWORK_HELP.format("model"))
    _: KW_ONLY  # the fields below then come after the positional fields of subclasses
    heads: int | None = setting(
        None, "Number of attention heads, for a file that does not state it; null: each head is 64 wide.", least=1
    )


@dataclass
class ExportSettings(ModelSettings):
    model: str = setting(
        "",
        f"{MODEL_HELP} The `out` folder of an evaluation gives its head together with its backbone.",
        is_path=True,
        takes_url=True,
        required=True,
    )
    out: str = setting("", "The folder to write.", is_path=True, required=True)
    format: str = setting(
        "huggingface",
        "The library to write for; `official_teacher` is a teacher_checkpoint.pth with heads, and its config.",
        choices=("huggingface", "timm", "onnx", "official", "official_teacher"),
    )
    dtype: str = setting(
        "float32", "The data type of the weights; ONNX files and heads need float32.", choices=("float32", "bf16")
    )
    image_size: int | None = setting(
        None,
        "The image size that the export states, and at which its features are exact; null: the model's usual size.",
        least=1,
        most=8192,
    )
    backbone: str | None = setting(None, BACKBONE_HELP, is_path=True, takes_url=True)
