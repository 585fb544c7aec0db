"""The real CUDA step, compiled to machine code and counted on a machine that has no GPU."""
