dim: 1024
depth: 24
heads: 16
