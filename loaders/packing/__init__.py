"""Sequence packing: several documents or examples in one sequence of fixed length."""
