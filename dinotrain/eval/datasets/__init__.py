"""The images that an evaluation trains on and scores: their labels, groups and splits."""
