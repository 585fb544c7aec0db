kind: convnext
dim: 1024
stages: [3, 3, 27, 3]
