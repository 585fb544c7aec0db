"""What runs on each rank of a job."""
