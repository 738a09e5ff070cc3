"""A dataset's rows as they are read: splits and selections, attributes, tokens and records."""
