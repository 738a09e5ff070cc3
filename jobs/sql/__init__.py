"""Users' SQL expressions, as conditions and as orders. DuckDB evaluates them."""
