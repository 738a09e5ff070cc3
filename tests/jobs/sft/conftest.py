import pytest

from tests.jobs.sft.chats import Stock


@pytest.fixture
def stock(tmp_path):
    def make(name):
        (tmp_path / name).mkdir()
        return Stock(name, tmp_path / name)

    return make
