dim: 1280
depth: 32
heads: 20
ffn: swiglu
ffn_ratio: 6
