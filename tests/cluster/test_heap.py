import subprocess
import sys

import pytest

# The small blocks that stay pin the freed ones between them, as Ray's objects do in a worker.
FREE_AND_TRIM = """
import sys
from shardmill.cluster.heap import Heap, private_bytes

ballast = b"x" * (64 << 20)
heap = Heap()
heap.trim_if_grown()
blocks = [b"x" * (64 << 10) for _ in range(16 * int(sys.argv[1]))]
staying = blocks[15::16]
del blocks
before = private_bytes()
heap.trim_if_grown()
print((before - private_bytes()) >> 20)
"""


@pytest.mark.parametrize(("freed", "returned"), [(16, 0), (128, 120)])
def test_freed_megabytes_go_back_to_the_system_only_once_they_are_many(freed, returned):
    done = subprocess.run([sys.executable, "-c", FREE_AND_TRIM, str(freed)], capture_output=True, check=True)
    assert int(done.stdout) == pytest.approx(returned, abs=6)


BATCHES = """
import resource, sys
from shardmill.cluster.heap import reuse_freed_arrays

if sys.argv[1] == "True":
    reuse_freed_arrays()
before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
for _ in range(20):
    arrays = [b"x" * (1 << 20) for _ in range(8)]
    del arrays
print(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before)
"""


def test_batches_fault_their_pages_in_only_once():
    usual, reusing = (int(subprocess.check_output([sys.executable, "-c", BATCHES, str(on)])) for on in (False, True))
    assert reusing < usual / 5
