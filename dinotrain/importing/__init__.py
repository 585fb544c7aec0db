"""`dinotrain import`: from an official trainer's output to a run that goes on here."""
