"""`dedup`: exact duplicates by content hash, and near duplicates by MinHash and LSH."""
