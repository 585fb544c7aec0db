import os

import torch

if not torch.cuda.is_available():  # Triton reads it on import, and parts of PyTorch import Triton
    os.environ.setdefault("TRITON_INTERPRET", "1")
