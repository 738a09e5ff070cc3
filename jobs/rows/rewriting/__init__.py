"""A dataset as the input of a row job, as in `tokenize DATASET`. `dataset_input.py` joins the other modules."""
