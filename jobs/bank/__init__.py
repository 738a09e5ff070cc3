"""`bank`: vectors from feature files, joined to an index's images by key."""
