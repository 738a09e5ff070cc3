"""Which samples make each global batch. Every order is a pure function of seed, epoch and position."""
