import pytest

import shardmill
from tests.helpers import HERE
from tests.recipes.corpus import add_part


@pytest.fixture
def here(tmp_path, tiny, monkeypatch):
    """The working folder, with the tokenizer `tiny` and the first part of `corpus`."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "tiny").symlink_to(tiny)
    add_part(1)
    return tmp_path


@pytest.fixture
def run(here):
    """Writes some steps, which begin on line 3, and runs them. Gives the result."""

    def run_steps(*steps, **options):
        lines = ["variables: {out: web}", "steps:", *(f"  - {step}" for step in steps)]
        (here / "r.yaml").write_text("\n".join(lines))
        return shardmill.run("r.yaml", **HERE | options)

    return run_steps
