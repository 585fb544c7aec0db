# Runs on this machine without SLURM, with one process for each GPU, or a single process on the CPU.
launcher: local
gpus_per_node: null
