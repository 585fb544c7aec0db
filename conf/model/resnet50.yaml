kind: resnet
dim: 2048
stages: [3, 4, 6, 3]
