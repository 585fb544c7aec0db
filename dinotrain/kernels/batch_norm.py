"""Pickled ResNets of earlier releases name `SyncedBatchNorm` by this path, so it must stay importable from here."""

from dinotrain.distributed.collectives import all_reduce_sum
from dinotrain.distributed.ranks import group_world_size
from dinotrain.models.batch_norm import SyncedBatchNorm
from torch import Tensor
from torch import nn
from typing import Any
import torch

__all__ = ["SyncedBatchNorm"]
