"""All that knows Ray: starting or joining it, sharing it among jobs, scheduling units on it, and submitting to it."""
