kind: convnext
dim: 1536
stages: [3, 3, 27, 3]
