dim: 64
depth: 3
heads: 2
