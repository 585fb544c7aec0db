"""The settings of the official trainers, translated to ours and back."""
