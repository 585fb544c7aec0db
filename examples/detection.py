"""Trains the Deformable DETR of transformers on an exported backbone. This is a script, and not a plug-in.

dinotrain export model=runs/photos out=exported
python examples/detection.py exported images/ annotations.json detector/

The annotations are in COCO's format. The script needs transformers and scipy.
"""

import argparse
import json
from pathlib import Path
from typing import Any

import torch
import transformers
from PIL import Image
from torch.utils.data import DataLoader


def build_detector(backbone_folder: Path, class_names: list[str], **options: Any) -> Any:
    # `AutoBackbone.from_pretrained` would look the folder's name up on the hub.
    backbone_config = transformers.AutoConfig.from_pretrained(backbone_folder, out_indices=[-1])
    backbone_class = transformers.MODEL_FOR_BACKBONE_MAPPING[type(backbone_config)]
    backbone = backbone_class.from_pretrained(backbone_folder, config=backbone_config, dtype=torch.float32)
    config = transformers.DeformableDetrConfig(
        backbone_config=backbone.config, id2label=dict(enumerate(class_names)), **options
    )
    detector = transformers.DeformableDetrForObjectDetection(config)
    # A config gives only the architecture. Without this line, the backbone would start from random weights.
    detector.model.backbone.model.load_state_dict(backbone.state_dict())
    return detector


def build_processor(backbone_folder: Path, size: int) -> Any:
    exported = transformers.AutoImageProcessor.from_pretrained(backbone_folder)
    return transformers.DeformableDetrImageProcessor(
        size={"height": size, "width": size}, image_mean=exported.image_mean, image_std=exported.image_std
    )


def read_coco(images: Path, annotations: Path) -> tuple[list[dict[str, Any]], list[str]]:
    """Returns a record for each image, and the class names. The classes are renumbered from 0."""
    coco = json.loads(annotations.read_bytes())
    class_numbers = {category["id"]: number for number, category in enumerate(coco["categories"])}
    records = {}
    for image in coco["images"]:
        records[image["id"]] = {"path": images / image["file_name"], "image_id": image["id"], "annotations": []}
    for box in coco["annotations"]:
        records[box["image_id"]]["annotations"].append(box | {"category_id": class_numbers[box["category_id"]]})
    return list(records.values()), [category["name"] for category in coco["categories"]]


def train(detector: Any, processor: Any, records: Any, epochs: int, batch_size: int = 4) -> list[float]:
    """Returns each epoch's mean loss."""

    def collate(batch: list[dict[str, Any]]) -> Any:
        images = [Image.open(record["path"]).convert("RGB") for record in batch]
        return processor(images=images, annotations=batch, return_tensors="pt")

    device = "cuda" if torch.cuda.is_available() else "cpu"
    detector.to(device).train()
    pretrained = [weight for name, weight in detector.named_parameters() if ".backbone." in name]
    new = [weight for name, weight in detector.named_parameters() if ".backbone." not in name]
    optimizer = torch.optim.AdamW([{"params": new, "lr": 2e-4}, {"params": pretrained, "lr": 2e-5}], weight_decay=1e-4)
    loader = DataLoader(records, batch_size, shuffle=True, collate_fn=collate)

    losses = []
    for epoch in range(epochs):
        total = 0.0
        for batch in loader:
            labels = [label.to(device) for label in batch["labels"]]
            loss = detector(pixel_values=batch["pixel_values"].to(device), labels=labels).loss
            optimizer.zero_grad()
            loss.backward()
            torch.nn.utils.clip_grad_norm_(detector.parameters(), 0.1)
            optimizer.step()
            total += loss.item()
        losses.append(total / len(loader))
        print(f"epoch {epoch + 1}: loss {losses[-1]:.3f}")
    return losses


def main(arguments: list[str] | None = None) -> list[float]:
    parser = argparse.ArgumentParser(description="Train a detector on an exported backbone.")
    for name in ("backbone", "images", "annotations", "out"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--size", type=int, default=448, help="of the images; a multiple of the patch size")
    parser.add_argument("--epochs", type=int, default=50)
    parser.add_argument("--layers", type=int, default=6, help="of the encoder, and of the decoder; at least 2")
    options = parser.parse_args(arguments)
    if options.out.exists():
        parser.error(f"{options.out} exists; choose another folder")

    records, class_names = read_coco(options.images, options.annotations)
    processor = build_processor(options.backbone, options.size)
    detector = build_detector(
        options.backbone, class_names, encoder_layers=options.layers, decoder_layers=options.layers
    )
    losses = train(detector, processor, records, options.epochs)
    detector.save_pretrained(options.out)
    processor.save_pretrained(options.out)
    return losses


if __name__ == "__main__":
    main()
