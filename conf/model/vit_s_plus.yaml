dim: 384
depth: 12
heads: 6
ffn: swiglu
ffn_ratio: 6
