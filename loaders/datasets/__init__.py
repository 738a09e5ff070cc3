"""The interface of all datasets; those of tokens, fine-tuning examples and records; and their collators."""
