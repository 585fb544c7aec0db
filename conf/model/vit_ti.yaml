dim: 192
depth: 12
heads: 3
