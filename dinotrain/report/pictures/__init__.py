"""Pictures of batches and of features."""
