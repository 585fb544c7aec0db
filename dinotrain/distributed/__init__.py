"""The ranks of a job: their devices, their process groups, and the communication between them."""
