"""`decontaminate`: the rows that share an n-gram with a test item."""
