"""What every job stands on: runners, stages, the life of an output, the merge and appends."""
