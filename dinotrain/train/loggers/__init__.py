"""Where a run's messages, metrics and alerts go: the console, Weights & Biases, TensorBoard and plug-ins."""
