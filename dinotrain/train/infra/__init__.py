"""How the step runs on its devices: precision, sharding, compilation and fast paths."""
