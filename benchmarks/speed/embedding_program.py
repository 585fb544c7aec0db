"""The plain transformers loop that `benchmarks.speed.embedding` times: MODEL FOLDER PRECISION OUT."""

import sys
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from transformers import AutoImageProcessor, AutoModel

BATCH = 64

if __name__ == "__main__":
    name, folder, precision, out = sys.argv[1:]
    dtype = torch.bfloat16 if precision == "bf16" else torch.float32
    processor = AutoImageProcessor.from_pretrained(name)
    model = AutoModel.from_pretrained(name, dtype=dtype).eval()
    paths = sorted(Path(folder).iterdir())
    features = []
    with torch.inference_mode():
        for first in range(0, len(paths), BATCH):
            images = [Image.open(path).convert("RGB") for path in paths[first : first + BATCH]]
            pixels = processor(images, return_tensors="pt").pixel_values.to(dtype)
            features.append(model(pixels).last_hidden_state[:, 0].float().numpy().copy())
    np.save(out, np.concatenate(features))
