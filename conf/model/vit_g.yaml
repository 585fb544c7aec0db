dim: 1536
depth: 40
heads: 24
ffn: swiglu
ffn_ratio: 4
