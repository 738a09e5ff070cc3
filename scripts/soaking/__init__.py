"""The soak test. See docs/guarantees.md."""
