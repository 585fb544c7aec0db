# Nodes of eight H100s with 80 GB. A site's own profile builds on this one: see docs/guides/clusters.md.
gpus_per_node: 8
cpus_per_rank: 10
memory_gib: 0
card: H100
