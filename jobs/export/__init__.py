"""`export`: a dataset in another tool's format."""
