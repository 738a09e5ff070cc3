"""Bytes on a disk, in an object store or on the Hub: files and URLs, byte ranges, checksums, mmap, the cache."""
