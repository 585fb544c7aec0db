"""`dinotrain curate`: turns a raw pool of images into a deduplicated, balanced and relevant selection."""
