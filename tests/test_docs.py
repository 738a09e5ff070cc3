"""The manual's examples run, and its links lead somewhere. `sh` and `python` blocks run; `bash` blocks are parsed."""

import contextlib
import functools
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import shardmill
from shardmill.commands import cli
from tests.helpers import ROOT, trainers_can_run

PAGES = {page.name: page for page in (ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md")))}
# A page starts in the folder that the README's examples leave, unless it needs what a later page makes.
STARTS_AFTER = {"README.md": None} | dict.fromkeys(("loaders.md", "other-tools.md", "steering.md"), "choosing.md")


def examples_in(page):
    """Each block's language, the line on which its code begins, and the code."""
    text = page.read_text()
    blocks = re.finditer(r"^```(python|sh|bash|yaml)\n(.*?)^```", text, re.DOTALL | re.MULTILINE)
    return [(block[1], text.count("\n", 0, block.start(2)) + 1, block[2]) for block in blocks]


def run_commands(language, code):
    for line in code.splitlines():
        program, *words = shlex.split(line, comments=True)
        if language == "sh":
            assert program == "shardmill"
            cli.main(words, standalone_mode=False)
        elif program == "shardmill":
            cli.commands[words[0]].make_context(words[0], words[1:])


def run_examples(page):
    names = {}
    for language, line, code in examples_in(page):
        try:
            if language == "python":
                exec(compile("\n" * (line - 1) + code, str(page), "exec"), names)  # so tracebacks give the page's lines
            elif language == "yaml":
                if name := re.match(r"# (\S+\.yaml)\n", code):
                    Path(name[1]).write_text(code)
            else:
                run_commands(language, code)
        except (Exception, SystemExit) as error:
            raise AssertionError(f"{page}:{line}: this example failed: {error!r}") from error


@pytest.fixture(scope="module")
def folder_after(tmp_path_factory):
    """Runs a page, once, and gives a snapshot of its folder. All run at one path, since datasets record paths."""
    root = tmp_path_factory.mktemp("manual")
    here = root / "quickstart"

    @functools.cache
    def run(name):
        earlier = STARTS_AFTER.get(name, "README.md")
        snapshot = earlier and run(earlier)
        shutil.rmtree(here, ignore_errors=True)
        if snapshot:
            shutil.copytree(snapshot, here, symlinks=True)
        else:
            subprocess.run([sys.executable, ROOT / "scripts/make_samples.py", here], check=True)
        with contextlib.chdir(here), shardmill.Session(workers=0):
            run_examples(PAGES[name])
        return here.rename(root / name)

    return run


@pytest.mark.xdist_group("manual")  # or each pytest worker would run the README
@pytest.mark.parametrize("name", [name for name, page in PAGES.items() if examples_in(page)])
def test_the_examples_run(folder_after, name):
    if name == "trainers.md" and not trainers_can_run():
        pytest.skip("the trainers need a newer transformers")
    folder_after(name)


def test_the_readme_shows_the_quickstarts_recipe():
    assert (ROOT / "docs/examples/quickstart.yaml").read_text() in PAGES["README.md"].read_text()


def test_the_manual_has_its_examples():
    assert sum(len(examples_in(page)) for page in PAGES.values()) > 25


@pytest.mark.parametrize(
    ("language", "code"), [("python", "1 / 0"), ("sh", "shardmill info"), ("bash", "shardmill info")]
)
def test_a_failing_example_is_named_by_its_page_and_line(tmp_path, language, code):
    (page := tmp_path / "page.md").write_text(f"# Title\n\n```python\nx = 1\n```\n\n```{language}\n{code}\n```\n")
    with pytest.raises(AssertionError, match=r"page\.md:8: "):
        run_examples(page)


@pytest.mark.parametrize("name", PAGES)
def test_links_and_paths_lead_somewhere(name):
    page = PAGES[name]
    prose = re.sub(r"^```.*?^```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.is_file()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [heading.lower().replace(" ", "-") for heading in headings]
    for path in re.findall(r"`((?:base|storage|formats|jobs|loaders|cluster|scripts|tests)/[\w/.]+)`", prose):
        assert (ROOT / path).exists() or (ROOT / "src/shardmill" / path).exists()
