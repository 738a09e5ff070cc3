"""Reading a dataset's stored rows in a job."""
