import os

import pytest
import torch

pytest.register_assert_rewrite("tests.support")  # so that a failed assertion there shows its values

if not torch.cuda.is_available():  # Triton reads it on import, and parts of PyTorch import Triton
    os.environ.setdefault("TRITON_INTERPRET", "1")
