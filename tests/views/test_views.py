import json
import os
import pty
import re
import subprocess
import sys
from html.parser import HTMLParser
from pathlib import Path

import pytest

import shardmill
from shardmill import DataError
from shardmill.loaders import RecordWriter
from tests.helpers import (
    HERE,
    ROOT,
    SAMPLES,
    command,
    file_hashes,
    picture,
    run,
    stored,
    write_bank,
    write_rows,
    write_tar,
    write_texts,
)

HOSTILE = '\x1b]0;title\x07\x9b2J\u202e<img src=x onerror="alert(1)">[bold]'


def test_a_token_leads_to_its_document_and_line(tokenize, texts, small_units):
    path = tokenize(texts).path
    start = sum(map(len, stored(path)[:200]))
    shown = shardmill.show(path, token=start + 1)
    assert re.match(r"train document 200, from .*jsonl, line 201", shown)
    assert re.sub("[⟦⟧]", "", shown).endswith(f"{texts[200]}<|endoftext|>")
    assert "document 199," in shardmill.show(path, token=start - 1)
    with pytest.raises(DataError, match="no number 300"):
        shardmill.show(path, 300)


@pytest.fixture
def hostile(tiny, tmp_path):
    """A dataset of each kind, with markup and escape sequences in its texts, keys and file names."""
    name, options = tmp_path / HOSTILE, {"skip_errors": True, **HERE}
    chat = [{"role": "user", "content": f"⟦{HOSTILE}⟧"}, {"role": "assistant", "content": "fine"}]
    source = write_rows(Path(f"{name}.jsonl"), [{"text": HOSTILE, "messages": chat}, {HOSTILE: 1}])
    template = ROOT / "tests/jobs/sft/templates/gemma.jinja"
    shardmill.tokenize(source, tokenizer=tiny, out=tmp_path / "tokens", val_ratio=0, **options)
    shardmill.sft(
        source, tokenizer=tiny, chat_template=template, max_length=999, out=tmp_path / "sft", val_ratio=0, **options
    )
    shardmill.records(source, out=tmp_path / "records", **options)
    members = [
        (f"{HOSTILE}.jpg", picture()),
        (f"{HOSTILE}.txt", HOSTILE.encode()),
        (f"b.{HOSTILE}", b""),
        ("c.jpg", b"bad"),
    ]
    shardmill.index(write_tar(Path(f"{name}.tar"), members), out=tmp_path / "tars", **options)
    shardmill.bank(tmp_path / "tars", write_bank(tmp_path / "b.pt", [0], key=HOSTILE), name="<b>", **HERE)
    return tmp_path


def test_users_text_stays_text(hostile):
    class Page(HTMLParser):
        def handle_starttag(self, tag, attributes):
            assert tag not in ("script", "b", "a", "link")
            assert all(
                not name.startswith("on") and (name != "src" or value.startswith("data:")) for name, value in attributes
            )

    for kind in ("tokens", "sft", "records", "tars"):
        printed = str(shardmill.info(hostile / kind, html=hostile / "page.html")) + shardmill.show(hostile / kind)
        page = (hostile / "page.html").read_text()
        Page().feed(page)
        assert "onerror" in printed
        assert "&lt;img src=x" in page
        assert not re.search("[\x1b\x07\x9b\u202e]", printed + page)
    assert "data:image/jpeg" in page
    assert "Samples with a vector" in page
    assert re.findall("⟦(.*?)⟧", shardmill.show(hostile / "sft")) == ["trained", "fine<end_of_turn>"]
    assert "txt: " in shardmill.show(hostile / "tars", key=HOSTILE)
    assert (
        "\x1b"
        not in run("info", hostile / f"no{HOSTILE}", status=1).stderr + run("info", f"--{HOSTILE}", status=2).stderr
    )


def test_info_gives_lengths_sources_and_the_ledger(tokenize, tmp_path):
    sources = [
        write_texts(tmp_path / "a.jsonl", ["\x01" * 2, "\x01" * 9, ""]),
        write_texts(tmp_path / "b.jsonl", ["\x01"]),
    ]
    path = tokenize(sources).path
    facts = json.loads(run("info", path, "--json").stdout)
    assert facts["histogram"] == {"2-3": 2, "4-7": 0, "8-15": 1}
    assert [source["tokens"] for source in facts["sources"]] == [13, 2]
    assert "4 read = 3 written + 1 dropped (blank)" in str(shardmill.info(path))


def test_an_empty_store_can_be_described(tmp_path):
    RecordWriter(tmp_path / "store").finalize()
    assert "0 records" in str(shardmill.info(tmp_path / "store", html=tmp_path / "page.html"))


def test_progress_is_a_bar_on_a_terminal_and_lines_in_a_log(tmp_path):
    job = (
        "records",
        write_texts(tmp_path / "a.jsonl", ["a"]),
        "--workers",
        0,
        "--overwrite",
        "--out",
        tmp_path / "out",
    )
    logged = run(*job)
    assert "MB/s" in logged.stderr
    assert "\r" not in logged.stderr
    assert "records, written" in logged.stdout
    ours, theirs = pty.openpty()
    subprocess.run(["stty", "cols", "100", "rows", "30"], stdin=theirs, check=True)
    subprocess.run(command(*job), stderr=theirs, stdout=subprocess.DEVNULL, check=True)
    os.close(theirs)
    assert b"0%|" in os.read(ours, 4096)
    os.close(ours)


def test_bad_usage_is_status_2(tmp_path):
    assert "--tokenizer" in run("tokenize", "a", "--out", tmp_path, status=2).stderr
    assert "exclude" in run("records", "a", "--out", tmp_path, "--append", "--overwrite", status=2).stderr


def test_dry_runs_of_the_other_jobs_change_nothing(hostile, tiny):

    before, dry = file_hashes(hostile), {"dry_run": True, **HERE}
    new, source = (
        {"out": hostile / "new", **dry},
        write_rows(hostile.parent / "pairs.jsonl", [{"prompt": "a", "completion": "b"}]),
    )
    for summary in (
        shardmill.sft(source, tokenizer=tiny, max_length=9, **new),
        shardmill.records(source, **new),
        shardmill.index(SAMPLES / "tars", **new),
        shardmill.bank(hostile / "tars", hostile / "b.pt", name="c", **dry),
        shardmill.export(hostile / "tokens", format="npy", **new),
        shardmill.import_(SAMPLES / "freqtok", format="freqtok", **new),
    ):
        assert summary.plan["estimated_output_bytes"] > 0
        assert "estimate" in str(summary)
    assert file_hashes(hostile) == before


def test_help_loads_nothing_heavy_and_loaders_say_what_they_need():
    code = """
import sys, shardmill.cli
print({"numpy", "ray", "torch", "transformers", "pyarrow"} & set(sys.modules))
sys.modules["torch"] = None
import shardmill.loaders
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.stdout == "set()\n"
    assert "needs PyTorch" in done.stderr
