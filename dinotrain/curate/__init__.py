"""From a raw pool of images to a deduplicated, balanced and relevant selection."""
