"""Merging a low-rank update into its layer."""

import torch

from dinotrain.models.adapters import merge_lora


def test_a_merged_weight_does_not_depend_on_the_order_of_the_sum():
    """Machines sum in different orders, and a model's checksum covers every bit."""
    torch.manual_seed(0)
    weight, down, up = torch.randn(96, 32), torch.randn(16, 32), torch.randn(96, 16)
    merged = merge_lora(weight, down, up, 0.3)
    torch.testing.assert_close(merged, weight + 0.3 * up @ down)
    assert torch.equal(merged, merge_lora(weight, down.flip(0), up.flip(1), 0.3))
