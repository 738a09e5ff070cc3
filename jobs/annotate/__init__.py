"""`annotate`: attributes from other files, or from the members of an index's samples."""
