"""A user's `--map` function: what it consists of, whether it has changed, and how it reaches the workers."""
