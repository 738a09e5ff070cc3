"""Python runs this at the start of each process that the tests start, since conftest.py puts it on PYTHONPATH."""

import gc

gc.set_threshold(50_000)  # by default, collections are a quarter of the time that importing Ray or torch takes
