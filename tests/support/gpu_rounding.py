"""Makes Triton's interpreter round as a GPU does. As a program, it then runs `dinotrain`.

The interpreter truncates to bf16, and its cast to float8 loses the carry where a value rounds up to a power of two.
"""

import sys

import torch

from dinotrain.cli.entry import main
from dinotrain.kernels.scaled import FLOAT8, LARGEST

# By Triton's name: the type, and the integer type in which the interpreter holds its bits.
TYPES = {"fp32": (torch.float32, torch.int32), "bf16": (torch.bfloat16, torch.int16), "fp8e4nv": (FLOAT8, torch.uint8)}


def convert_like_a_gpu(array, source, target, rounding):
    source_type, source_bits = TYPES[source.name]
    target_type, target_bits = TYPES[target.name]
    values = torch.tensor(array).view(source_bits).view(source_type).float()
    if target_type == FLOAT8:
        values = values.clamp(-LARGEST, LARGEST)
    return values.to(target_type).view(target_bits).numpy()


if __name__ == "__main__":
    from triton.runtime import interpreter

    interpreter._convert_float = convert_like_a_gpu
    sys.exit(main())
