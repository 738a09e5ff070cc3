"""`index`, `bank` and `embed`: WebDataset tars and their vectors."""
