"""`dinotrain plan`: estimates of a job's memory and time, and advice for a job that does not fit."""
