"""What people see: summaries, single rows and the HTML page. Users' text is escaped here."""
