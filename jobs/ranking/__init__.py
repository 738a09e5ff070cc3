"""Exact ranks of rows, weighted by their tokens and within groups: what budgets and percentiles share."""
