"""Several datasets as one: in fixed proportions, or in the stages of a schedule."""
