"""Ray alone: start or join it, run units on it, submit to it."""
