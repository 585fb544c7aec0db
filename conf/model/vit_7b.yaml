dim: 4096
depth: 40
heads: 32
ffn: swiglu
ffn_ratio: 3
ffn_align: 64
