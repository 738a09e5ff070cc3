"""Finding input files, cutting them into units, and reading their rows."""
