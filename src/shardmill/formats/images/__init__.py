"""Images: which member of a sample is its image, how it is decoded, and its stored size."""
