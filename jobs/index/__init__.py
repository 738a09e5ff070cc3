"""`index`: where each sample of some WebDataset tars lies."""
