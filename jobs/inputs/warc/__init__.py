"""Web archives, WARC and WET, as rows. This needs the extra `warc`, so it is imported only to read one."""
