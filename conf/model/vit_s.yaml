dim: 384
depth: 12
heads: 6
