"""What surrounds every job, whichever command runs it."""

import numpy as np

import shardmill
from tests.helpers import HERE, stored


def test_an_export_in_a_pulled_copy_follows_the_next_pull(tokenize, tmp_path):
    copy = shardmill.pull(tokenize(["wheat"], "old").path, tmp_path / "copy", quiet=True).path
    shardmill.export(copy, format="npy", out=copy, **HERE)
    shardmill.pull(new := tokenize(["rye and oats"], "new").path, copy, overwrite=True, quiet=True)
    assert [np.load(tmp_path / "copy/train.npy").tolist()] == stored(new)
