"""What a run stores: its folder, logs and checkpoints, on a disk or in a bucket."""
