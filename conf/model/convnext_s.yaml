kind: convnext
dim: 768
stages: [3, 3, 27, 3]
