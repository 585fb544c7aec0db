# The Fashion-MNIST images that ship with the package.
path: sample:train
