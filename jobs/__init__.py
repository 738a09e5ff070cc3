"""Each job's plan, work and merge. Nothing here knows Ray: a job is handed a `Runner`."""
