"""`select`: the rows for which a condition holds, as a split that copies nothing."""
