"""`embed`: vectors that a model computes for an index's images."""
