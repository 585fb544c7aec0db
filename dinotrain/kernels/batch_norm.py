"""Pickled ResNets of earlier releases name `SyncedBatchNorm` by this path, so it must stay importable from here."""

from dinotrain.models.batch_norm import SyncedBatchNorm

__all__ = ["SyncedBatchNorm"]
