# This machine, without SLURM: a process for each of its GPUs, or one on its CPU.
launcher: local
gpus_per_node: null
