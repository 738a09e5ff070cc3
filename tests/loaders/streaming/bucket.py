"""Where the streamed datasets lie, and what a test can observe of their fetching."""

import threading

import pytest

from tests.helpers import wait_for

REMOTE = "s3://bucket/streaming"
BLOCKS = {"block_size": 8, "block_window": 4}
LARGE = {"block_size": 64, "block_window": 2}  # of 256 KB
MARKS = [pytest.mark.filterwarnings("error:Data left the cache"), pytest.mark.xdist_group("streaming")]


def wait_until_quiet():
    wait_for(lambda: not any(thread.name == "shardmill-background" for thread in threading.enumerate()))


def fetched(s3, name=""):
    return [size for method, path, size in s3.sent if method == "GET" and name in path]
