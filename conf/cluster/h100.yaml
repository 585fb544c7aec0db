# Nodes of eight H100s with 80 GB. To write a profile for your site, see docs/guides/clusters.md.
gpus_per_node: 8
cpus_per_rank: 10
memory_gib: 0
card: H100
