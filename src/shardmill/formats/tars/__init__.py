"""The index of WebDataset tars: samples, their members and their keys."""
