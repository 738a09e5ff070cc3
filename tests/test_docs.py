import re
import shlex
import subprocess
import sys

import pytest
import torch  # noqa: F401  (a command hides torch from transformers unless it is loaded already)

from shardmill.commands import cli
from shardmill.jobs.frame.runner import InlineRunner
from tests.helpers import ROOT, trainers_can_run

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


def run_examples(page):
    names, count = {}, 0
    for language, code in re.findall(r"^```(\w+)\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE):
        if language == "python":
            exec(compile(code, str(page), "exec"), names)
        for line in code.splitlines() if language in ("sh", "bash") else ():
            program, *words = shlex.split(line, comments=True)
            if language == "sh":
                assert program == "shardmill"
                cli.main(words, standalone_mode=False)
            elif program == "shardmill":
                cli.commands[words[0]].make_context(words[0], words[1:])
        count += 1
    return count


def test_the_examples_run(tmp_path, monkeypatch):
    subprocess.run([sys.executable, ROOT / "scripts/make_samples.py", tmp_path], check=True)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("shardmill.cluster.connect.open_runner", lambda *_: InlineRunner())
    pages = [page for page in PAGES if page.name != "trainers.md" or trainers_can_run()]
    assert sum(map(run_examples, pages)) > 25


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_paths_lead_somewhere(page):
    prose = re.sub(r"^```.*?^```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.is_file()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [heading.lower().replace(" ", "-") for heading in headings]
    for path in re.findall(r"`((?:base|storage|formats|jobs|loaders|cluster|scripts|tests)/[\w/.]+)`", prose):
        assert (ROOT / path).exists() or (ROOT / "src/shardmill" / path).exists()
