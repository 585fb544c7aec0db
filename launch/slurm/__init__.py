"""Runs a job under SLURM: its batch script, its ranks and its requeues. `cluster=local` runs the same ranks here."""
