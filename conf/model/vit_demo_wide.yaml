dim: 128
depth: 2
heads: 4
