"""Other tools' formats, one module each. Integers are little-endian throughout."""
