import functools

import pytest

from tests.jobs.sft.chats import Stock, save_tokenizer_for


@pytest.fixture(scope="session")
def stock_tokenizer(tmp_path_factory):
    """Gives the tokenizer for a template's name, which is built and loaded once for all tests."""
    folder = tmp_path_factory.mktemp("stock")
    return functools.cache(lambda name: save_tokenizer_for(name, folder / name))


@pytest.fixture
def stock(stock_tokenizer, tmp_path):
    def make(name):
        (tmp_path / name).mkdir()
        return Stock(name, stock_tokenizer(name), tmp_path / name)

    return make
