"""The jobs that choose among a dataset's rows, by attaching small tables: select, annotate, dedup, decontaminate."""
