"""The plainest programs that do the jobs which need PyTorch. Each imports only what it uses."""

import copy
import csv
import json
from typing import Any

from benchmarks.speed.commands.case import Workload
from benchmarks.speed.commands.inputs import SIDE

_BATCH = 64


def load_backbone(workload: Workload) -> Any:
    from transformers import AutoModel

    return AutoModel.from_pretrained(workload.inputs / "model")


def preprocess(workload: Workload) -> Any:
    from PIL import Image

    view = _test_view()
    return [view(Image.open(path).convert("RGB")) for path in workload.inputs.glob("images/*/*.jpg")]


def embed(workload: Workload) -> None:
    import numpy as np

    features, _ = _features(workload)
    np.save(workload.out, features.numpy())


def evaluate(workload: Workload) -> None:
    import torch

    features, labels = _features(workload)
    features = torch.nn.functional.normalize(features)
    is_scored = torch.rand(len(labels)) < 0.2
    nearest = (features[is_scored] @ features[~is_scored].T).topk(20).indices
    predicted = labels[~is_scored][nearest].mode().values
    workload.out.write_text(json.dumps({"top1": (predicted == labels[is_scored]).float().mean().item()}))


def predict(workload: Workload) -> None:
    from safetensors.torch import load_file

    head = load_file(workload.inputs / "classifier/head.safetensors")
    features, _ = _features(workload)
    logits = (features - head["centre"]) / head["scale"] @ head["weight"].T + head["bias"]
    probabilities, labels = logits.softmax(1).max(1)
    paths = sorted(workload.inputs.glob("images/*/*.jpg"))
    with workload.out.open("w") as file:
        csv.writer(file).writerows(zip(paths, labels.tolist(), probabilities.tolist(), strict=True))


def predict_masks(workload: Workload) -> None:
    """All images have one size, so whole batches are resized at once."""
    import torch
    from PIL import Image
    from safetensors.torch import load_file
    from torchvision.datasets import ImageFolder

    head = load_file(workload.inputs / "segmenter/head.safetensors")
    model = load_backbone(workload)
    loader = torch.utils.data.DataLoader(ImageFolder(workload.inputs / "images", _test_view()), _BATCH)
    workload.out.mkdir()
    for number, (batch, _) in enumerate(loader):
        with torch.no_grad():
            patches = model(batch).last_hidden_state[:, -4:]
        logits = (patches @ head["weight"].T + head["bias"]).mT.unflatten(2, (2, 2))
        masks = torch.nn.functional.interpolate(logits, SIDE, mode="bilinear").max(1).indices
        for row, mask in enumerate(masks.byte().numpy()):
            Image.fromarray(mask).save(workload.out / f"{number}_{row}.png")


def search(workload: Workload) -> None:
    import numpy as np
    import torch
    from torch.nn.functional import normalize

    pool = torch.from_numpy(np.load(workload.inputs / "features/cls-000000.npy"))
    keys = np.load(workload.inputs / "features/keys-000000.npy")
    queries, _ = _features(workload, "queries/images")
    similarities, rows = (normalize(queries) @ normalize(pool).T).topk(10)
    with workload.out.open("w") as file:
        csv.writer(file).writerows(zip(keys[rows.flatten()], similarities.flatten().tolist(), strict=True))


def curate(workload: Workload) -> None:
    """Drops near copies, clusters once, and takes images from the clusters in turn."""
    import numpy as np
    import torch
    from sklearn.cluster import KMeans

    features = torch.nn.functional.normalize(_features(workload)[0])
    kept = np.flatnonzero((features @ features.T).tril(-1).amax(1) < 0.9999)
    clusters = KMeans(len(kept) // 10, random_state=0).fit_predict(features[kept])
    turns = np.zeros(len(kept))
    for cluster in np.unique(clusters):
        turns[clusters == cluster] = np.arange((clusters == cluster).sum())
    np.savetxt(workload.out, kept[turns.argsort()[:200]], "%d")


def visualize(workload: Workload) -> None:
    import torch
    from PIL import Image
    from torchvision.utils import save_image

    view = _test_view()
    images = torch.stack([view(Image.open(path).convert("RGB")) for path in workload.inputs.glob("images/*/*.jpg")])
    with torch.no_grad():
        patches = load_backbone(workload)(images).last_hidden_state[:, 1:]
    colours = torch.pca_lowrank(patches.flatten(0, 1), 3)[0].view(len(images), 2, 2, 3).permute(0, 3, 1, 2)
    save_image(torch.nn.functional.interpolate(colours, 224), workload.out, format="png", normalize=True)


def export(workload: Workload) -> None:
    load_backbone(workload).save_pretrained(workload.out)


def export_onnx(workload: Workload) -> None:
    """Does not run the exported model."""
    import torch

    images = torch.zeros(2, 3, 28, 28)
    torch.onnx.export(load_backbone(workload), (images,), workload.out, dynamic_shapes=[{0: "batch"}])


def import_official(workload: Workload) -> None:
    """Reads every tensor and writes it again, without renaming any."""
    from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

    dcp_to_torch_save(workload.inputs / "official/ckpt/99", workload.out)


def plan(workload: Workload) -> None:
    """Counts the images, and the weights and FLOPs of a ViT-S on the meta device."""
    import torch
    from torch.utils.flop_counter import FlopCounterMode

    images = list(workload.inputs.glob("images/*/*.jpg"))
    with torch.device("meta"), FlopCounterMode(display=False) as counter:
        model = torch.nn.Sequential(*(torch.nn.TransformerEncoderLayer(384, 6, 1536) for _ in range(12)))
        model(torch.empty(261, 1, 384))
    print(len(images), sum(weight.numel() for weight in model.parameters()), counter.get_total_flops())


def train(workload: Workload) -> None:
    """DINO at the demo's sizes, without iBOT, KoLeo or diagnostics."""
    import torch
    from torch import nn
    from torchvision import datasets, transforms
    from transformers import DINOv3ViTConfig, DINOv3ViTModel

    def crop(side: int, least_area: float) -> Any:
        changes = transforms.RandomHorizontalFlip(), transforms.ColorJitter(0.7), transforms.ToTensor()
        return transforms.Compose([transforms.RandomResizedCrop(side, (least_area, 1)), *changes])

    def logits(network: nn.ModuleList, crops: list[torch.Tensor]) -> torch.Tensor:
        backbone, head, prototypes = network
        bottleneck = head(backbone(torch.cat(crops)).pooler_output)
        return prototypes(nn.functional.normalize(bottleneck)).unflatten(0, (len(crops), -1))

    views = [crop(28, 0.8), crop(28, 0.8), crop(14, 0.6), crop(14, 0.6)]
    images = datasets.ImageFolder(workload.inputs / "images", lambda image: [view(image) for view in views])
    sampler = torch.utils.data.RandomSampler(images, num_samples=workload.size * _BATCH)
    sizes = {"hidden_size": 128, "intermediate_size": 512, "num_hidden_layers": 2, "num_attention_heads": 4}
    head = nn.Sequential(nn.Linear(128, 256), nn.GELU(), nn.Linear(256, 256), nn.GELU(), nn.Linear(256, 64))
    student = nn.ModuleList([DINOv3ViTModel(DINOv3ViTConfig(patch_size=14, **sizes)), head, nn.Linear(64, 512, False)])
    teacher = copy.deepcopy(student).requires_grad_(False)
    centre = torch.zeros(512)
    optimizer = torch.optim.AdamW(student.parameters())
    for crops, _ in torch.utils.data.DataLoader(images, _BATCH, sampler=sampler):
        scores = logits(teacher, crops[:2])
        targets = ((scores - centre) / 0.04).softmax(-1)
        centre.lerp_(scores.mean((0, 1)), 0.1)
        predicted = (torch.cat([logits(student, crops[:2]), logits(student, crops[2:])]) / 0.1).log_softmax(-1)
        pairs = [(target, view) for target in range(2) for view in range(4) if target != view]
        losses = [-(targets[target] * predicted[view]).sum(-1) for target, view in pairs]
        torch.stack(losses).mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        for average, weight in zip(teacher.parameters(), student.parameters(), strict=True):
            average.lerp_(weight.detach(), 0.05)
    torch.save([student.state_dict(), teacher.state_dict(), optimizer.state_dict()], workload.out)


def check_plugin(workload: Workload) -> None:
    """Calls a transform twice on each of 32 crops, and compares."""
    import torch

    for _ in range(32 * workload.size):
        crop = torch.rand(3, 32, 32)
        first, second = (crop * torch.rand((), generator=torch.Generator().manual_seed(0)) for _ in range(2))
        assert torch.equal(first, second) and first.isfinite().all()


def _test_view() -> Any:
    from torchvision import transforms

    resize = transforms.Resize(32, transforms.InterpolationMode.BICUBIC)
    normalise = transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
    return transforms.Compose([resize, transforms.CenterCrop(28), transforms.ToTensor(), normalise])


def _features(workload: Workload, folder: str = "images") -> tuple[Any, Any]:
    import torch
    from torchvision.datasets import ImageFolder

    model = load_backbone(workload)
    images = ImageFolder(workload.inputs / folder, _test_view())
    with torch.no_grad():
        parts = [model(batch).pooler_output for batch, _ in torch.utils.data.DataLoader(images, _BATCH)]
    return torch.cat(parts), torch.tensor(images.targets)
