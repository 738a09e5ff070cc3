"""The text of stored ids: decoded, normalized, and cut into words and n-grams."""
