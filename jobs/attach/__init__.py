"""What the jobs share that attach attributes, banks or selections to a dataset's rows."""
