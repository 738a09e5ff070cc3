import pytest

import shardmill
from tests.helpers import HERE, write_tar


@pytest.fixture
def index_of(tmp_path):
    return lambda members: shardmill.index(write_tar(tmp_path / "a.tar", members), out=tmp_path / "index", **HERE).path
