import os
import shutil
import subprocess
import sys
import sysconfig
import zipfile

import pytest

from tests.helpers import ROOT, expected_ids, stored, write_texts

PARTS = ("cluster", "jobs", "loaders", "src")


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree as a commit, so that uncommitted changes are tested too."""
    folder = tmp_path_factory.mktemp("repository")
    for name in PARTS:
        shutil.copytree(ROOT / name, folder / name, symlinks=True)
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    for words in ("init -q", "add .", "-c user.name=test -c user.email=test@example.com commit -qm test"):
        subprocess.run(["git", *words.split()], cwd=folder, check=True)
    return folder


@pytest.mark.parametrize("form", ["wheel", "git"])
def test_an_install_works_outside_the_checkout(repository, tiny, tmp_path, form):
    def call(*arguments):
        return subprocess.check_output(arguments, cwd=tmp_path, text=True, env=os.environ | {"PYTHONPATH": ""})

    package = f"git+file://{repository}"
    if form == "wheel":
        call(sys.executable, "-m", "build", "--no-isolation", "--outdir", "dist", repository)  # by way of the sdist
        [package] = tmp_path.glob("dist/*.whl")
        assert {name.partition("/")[0].partition("-")[0] for name in zipfile.ZipFile(package).namelist()} == {
            "shardmill"
        }
    call(sys.executable, "-m", "venv", "--without-pip", "env")
    # The dependencies are borrowed. A plain path does not bring the editable install along.
    [site] = tmp_path.glob("env/lib/*/site-packages")
    (site / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    call(
        "env/bin/python",
        "-m",
        "pip",
        "install",
        "--quiet",
        "--no-deps",
        "--no-build-isolation",
        "--ignore-installed",
        package,
    )

    (tmp_path / "loaders.py").write_text("raise SystemExit('a trainer has modules with these names too')")
    write_texts(tmp_path / "a.jsonl", ["wheat"])
    call(
        "env/bin/shardmill",
        "tokenize",
        "a.jsonl",
        "--tokenizer",
        tiny,
        "--out",
        "out",
        "--workers",
        str(int(form == "wheel")),
    )
    assert stored(tmp_path / "out") == expected_ids(tiny, ["wheat"])
    assert call("env/bin/python", "-c", "import shardmill.loaders as m; print(m.__file__)").startswith(str(site))
    assert (site / "shardmill/py.typed").exists()
