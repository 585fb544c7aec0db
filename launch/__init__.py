"""Planning, submitting, requeuing and watching jobs."""
