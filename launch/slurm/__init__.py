"""Submitting and requeuing SLURM jobs."""
