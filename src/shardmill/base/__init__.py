"""What every layer uses: errors, retries, heartbeats, threads, arrays and permutations."""
