import random
import shutil

import pytest

import shardmill
from shardmill.jobs.frame.workers import Workers
from tests.helpers import HERE, file_hashes, write_rows
from tests.jobs.text.oracle import edited, passages


@pytest.mark.parametrize("job", ["dedup", "decontaminate", "annotate", "select", "budget", "percentile"])
def test_an_end_in_each_stage_resumes_to_the_same_bytes(tokenize, tmp_path, monkeypatch, small_stages, job):
    """`scripts/soak` kills these commands at every write."""
    rng, texts = random.Random(0), [passages(100)[0]]
    for _ in range(11):
        texts.append(edited(texts[-1], rng, 1))
    rows = write_rows(tmp_path / "in.jsonl", [{"text": text, "n": n} for n, text in enumerate(texts + texts[:2])])
    start = tokenize(rows, keep="n", val_ratio=0.2).path
    options = {
        "dedup": {},
        "decontaminate": {"against": rows},
        "annotate": {"from_": rows, "on": "n", "keep": "copy=text"},
        "select": {"name": "s", "where": "n > 2", "fraction": 0.9},
        "budget": {"name": "s", "repeats": "n % 3", "max_tokens": 2000, "best": "n desc"},
        "percentile": {"percentile": "length", "per": "source"},
    }[job] | HERE
    job = {"budget": "select", "percentile": "annotate"}.get(job, job)
    calm, run = getattr(shardmill, job)(shutil.copytree(start, tmp_path / "calm"), **options), Workers.run
    for number, stage in enumerate(calm.stages):

        def run_until_ended(self, label, *arguments, stage=stage):
            for result in run(self, label, *arguments):
                if label == stage:
                    raise KeyboardInterrupt
                yield result

        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(Workers, "run", run_until_ended)
            getattr(shardmill, job)(start, **options)
        resumed = getattr(shardmill, job)(shutil.copytree(start, tmp_path / f"resumed-{number}"), **options)
        assert file_hashes(resumed.path) == file_hashes(calm.path)
        assert resumed.stages[stage]["resumed_units"] == 1
        assert "not used" not in str(resumed)
