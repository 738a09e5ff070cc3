"""Repeated passages: finding them for `dedup --spans`, keeping one copy in a selection, and cutting the others."""
