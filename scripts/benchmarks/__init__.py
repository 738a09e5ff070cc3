"""What `scripts/bench` runs. Each function compares two things on the same cores, in the same run."""
