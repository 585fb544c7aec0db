# Nodes of eight A100s with 80 GB.
gpus_per_node: 8
cpus_per_rank: 10
memory_gib: 0
card: A100
