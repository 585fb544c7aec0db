dim: 768
depth: 12
heads: 12
