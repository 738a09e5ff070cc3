"""PyTorch datasets of tokens, fine-tuning examples and records, and their collators."""
