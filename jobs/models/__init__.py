"""What the jobs that run a model share: finding and pinning it, loading it on a worker, and counting its labels."""
