"""What the student learns: the objectives that set-up chooses between, and their targets and loss terms."""
