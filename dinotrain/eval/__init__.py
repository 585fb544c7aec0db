"""Probes and scores for a trained backbone, both as `dinotrain eval` and during a training run."""
