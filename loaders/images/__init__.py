"""PyTorch datasets of an index's samples and images, with their vectors."""
