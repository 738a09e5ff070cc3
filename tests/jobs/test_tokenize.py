import gzip
import json
import os
import random
import resource
import shutil

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from tokenizers import Tokenizer, models, pre_tokenizers, processors

import shardmill
from shardmill import DataError, ShardmillError, UsageError
from shardmill.formats.dataset.output import Output
from shardmill.storage.folder import Folder
from tests.helpers import (
    expected_ids,
    file_hashes,
    make_texts,
    receipts,
    reference,
    run,
    save_tokenizer,
    stored,
    train_bpe,
    write_rows,
    write_texts,
)


def test_ids_are_the_references_in_input_order(tokenize, gpt2, texts, small_units):
    summary = tokenize(texts, tokenizer=gpt2)
    assert stored(summary) == expected_ids(gpt2, texts)
    assert (summary.engine, summary.tokenizer["dtype"]) == ("fastokens", "uint16")
    assert summary.units > 5
    assert reference(summary.tokenizer["folder"])(texts[0]) == reference(gpt2)(texts[0])


@pytest.mark.parametrize(
    ("vocabulary", "added", "text", "ids", "dtype"),
    [
        ({f"w{n}": n for n in range(65536)}, [], "w65535", [65535], "uint16"),
        ({f"w{n}": n for n in range(65536)}, ["<big>"], "w65535 <big>", [65535, 65536], "uint32"),
        ({"w0": 0, "w1": 1, "far": 70000}, [], "w1 far", [1, 70000], "uint32"),
    ],
)
def test_width_follows_the_largest_id(tokenize, tmp_path, vocabulary, added, text, ids, dtype):
    backend = Tokenizer(models.WordLevel(vocabulary, "w0"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    backend.add_tokens(added)
    summary = tokenize(
        [text], tokenizer=save_tokenizer(backend, tmp_path / "t", eos_token=None, bos_token=None), eos=False
    )
    assert (stored(summary), summary.tokenizer["dtype"]) == ([ids], dtype)


@pytest.mark.parametrize(("bos", "eos"), [(False, False), (False, True), (True, False), (True, True)])
def test_markers_come_once_as_asked_despite_the_tokenizers_own_settings(tokenize, tiny, tmp_path, texts, bos, eos):
    backend = train_bpe()
    backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    backend.enable_truncation(4)
    backend.enable_padding(length=300)
    summary = tokenize(texts, tokenizer=save_tokenizer(backend, tmp_path / "t"), bos=bos, eos=eos)
    assert stored(summary) == [[1] * bos + ids for ids in expected_ids(tiny, texts, eos)]


def test_a_tokenizer_without_eos_names_the_options(tokenize, tmp_path):
    tokenizer = save_tokenizer(train_bpe(), tmp_path / "t", eos_token=None)
    with pytest.raises(UsageError, match=r"--eos-token.*--no-eos"):
        tokenize(["a"], tokenizer=tokenizer)
    assert stored(tokenize(["a"], tokenizer=tokenizer, eos_token="</s>"))[0][-1] == 2


def test_a_document_larger_than_a_unit_and_a_shard_is_whole(tokenize, tiny, small_units, monkeypatch):
    monkeypatch.setattr("shardmill.formats.table.ShardWriter.__init__.__defaults__", (1000,))
    texts = ["a", "wheat " * 5000, "b"]
    assert stored(tokenize(texts)) == expected_ids(tiny, texts)


def test_a_missing_field_lists_the_others(tokenize, tmp_path):
    with pytest.raises(DataError, match=r"line 1: there is no field 'text', only 'id', 'body'.*--text-field"):
        tokenize(write_rows(tmp_path / "a.jsonl", [{"id": "1", "body": "x"}]))


def test_files_of_one_name_are_all_kept_in_natural_order(tokenize, tiny, tmp_path):
    names = ["a/x.txt", "b/x.txt", "part-2.txt", "part-10.txt"]
    for name in names:
        (tmp_path / "in" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "in" / name).write_text(name)
    assert stored(tokenize(tmp_path / "in")) == expected_ids(tiny, names)


def test_blank_documents_are_counted(tokenize):
    assert tokenize(["a", "", " \n", "b"]).ledger == {"read": 4, "written": 2, "dropped": {"blank": 2}, "notes": {}}


def test_the_split_follows_the_text_and_the_seed(tokenize, texts):
    summary = tokenize(texts + texts, val_ratio=0.3)
    train, val = ({tuple(ids) for ids in stored(summary, split)} for split in ("train", "val"))
    assert not train & val
    assert 60 < len(val) < 120
    assert {tuple(ids) for ids in stored(tokenize(texts[::-1], "reversed", val_ratio=0.3), "val")} == val
    assert {tuple(ids) for ids in stored(tokenize(texts, "seeded", val_ratio=0.3, seed=1), "val")} != val


@pytest.mark.parametrize("cut", [False, True])
@pytest.mark.parametrize("limit", [{"max_tokens": 10}, {"max_tokens": 4000}, {"max_samples": 1}, {"max_samples": 77}])
def test_limits_take_a_prefix_over_both_splits(tokenize, tiny, texts, tmp_path, request, limit, cut):
    if cut:
        request.getfixturevalue("small_units")
    wanted = []
    for ids in expected_ids(tiny, texts):
        if len(wanted) < limit.get("max_samples", 1e9) and sum(map(len, wanted)) < limit.get("max_tokens", 1e9):
            wanted.append(ids)
    source = write_texts(tmp_path / "a.jsonl", texts[: len(wanted)])
    source.write_text(source.read_text() + "a bad line past the cut\n" + json.dumps({"text": "more"}) * 300)
    summary = tokenize(source, val_ratio=0.5, **limit)
    assert sorted(stored(summary) + stored(summary, "val")) == sorted(wanted)
    assert summary.ledger["read"] == len(wanted)


def test_a_limit_stops_the_work_early(tokenize, texts, small_units, worked):
    assert tokenize(texts, max_samples=30).units > 2 * len(worked)


def test_a_bad_line_fails_with_its_place_or_is_listed(tokenize, tiny, texts, tmp_path, small_units):
    source = write_texts(tmp_path / "a.jsonl", texts[:200])
    source.write_bytes(source.read_bytes() + b'\n{"text": "caf\xe9"}\n{"text": "last"}\n')
    with pytest.raises(DataError, match=r"a.jsonl, line 202: the byte 0xE9.*UTF-8"):
        tokenize(source)
    summary = tokenize(source, skip_errors=True)
    assert stored(summary) == expected_ids(tiny, [*texts[:200], "last"])
    assert summary.resumed_units == summary.units - 1
    assert summary.ledger["dropped"] == {"error": 1}
    assert "a.jsonl, line 202" in shardmill.info(summary.path, losses=True).losses[0]
    assert "a.jsonl, line 203" in shardmill.show(summary.path, -1)


@pytest.mark.parametrize("ending", ["gz", "zst", "bz2", "xz"])
def test_a_cut_archive_fails_or_gives_what_is_there_once(tokenize, tiny, tmp_path, ending):
    from tests.jobs.inputs.test_inputs import COMPRESS

    texts = make_texts(12000, random.Random(1))
    data = COMPRESS[ending](write_texts(tmp_path / "whole", texts).read_bytes())
    (source := tmp_path / f"a.jsonl.{ending}").write_bytes(data[: len(data) * 9 // 10])
    with pytest.raises(DataError, match=rf"a.jsonl.{ending}, line [\d,]+: .* cut or damaged"):
        tokenize(source)
    summary = tokenize(source, skip_errors=True)
    rows = stored(summary)
    assert len(rows) > 5000
    assert rows[-3:] == expected_ids(tiny, texts[len(rows) - 3 : len(rows)])
    assert summary.ledger["dropped"] == {"error": 1}


def test_resume_redoes_only_what_is_missing_or_edited(tokenize, tiny, texts, tmp_path, small_units, worked):
    sources = [write_texts(tmp_path / f"in/{n}.jsonl", texts[n * 100 : n * 100 + 100]) for n in range(3)]
    worked.most = 8
    with pytest.raises(KeyboardInterrupt):
        tokenize(tmp_path / "in")
    unfinished = shardmill.info(tmp_path / "out")
    assert (unfinished.status, unfinished.resumed_units) == ("unfinished", 8)
    sources[0].write_text(sources[0].read_text().replace("mill", "hill"))
    receipts(tmp_path / "out")[0].write_text('{"torn')
    worked.most = None
    summary = tokenize(tmp_path / "in")
    assert 0 < summary.resumed_units < 8
    assert stored(summary) == expected_ids(tiny, [t.replace("mill", "hill") for t in texts[:100]] + texts[100:])
    assert file_hashes(summary.path) == file_hashes(tokenize(tmp_path / "in", "undisturbed").path)


def test_a_receipt_with_a_changed_digit_is_void(tokenize, texts, tmp_path, small_units, worked):
    source = write_texts(tmp_path / "a.jsonl", texts[:300])
    worked.most = 3
    with pytest.raises(KeyboardInterrupt):
        tokenize(source)
    damaged = receipts(tmp_path / "out")[0]
    data = bytearray(damaged.read_bytes())
    data[data.index(b'"tokens":') + len(b'"tokens":') + 1] ^= 1  # another digit, so the JSON stays valid
    damaged.write_bytes(data)
    worked.most = None
    summary = tokenize(source)
    assert summary.resumed_units == 2
    assert file_hashes(summary.path) == file_hashes(tokenize(source, "undisturbed").path)


def test_another_tokenizer_of_the_same_size_is_refused(tokenize, tiny, texts, tmp_path, small_units, worked):
    other, source = save_tokenizer(train_bpe(seed=1), tmp_path / "other"), write_texts(tmp_path / "a.jsonl", texts)
    assert len(reference(str(other))) == len(reference(str(tiny)))
    worked.most = 2
    with pytest.raises(KeyboardInterrupt):
        tokenize(source)
    worked.most = None
    with pytest.raises(DataError, match="another tokenizer"):
        tokenize(source, tokenizer=other)
    tokenize(source)
    with pytest.raises(DataError, match="another tokenizer"):
        tokenize(["more"], tokenizer=other, append=True)


def test_repeating_does_nothing_and_replacing_needs_overwrite(tokenize, tiny, tmp_path):
    source = write_texts(tmp_path / "a.jsonl", ["one"])
    before = file_hashes(tokenize(source).path)
    assert "Nothing to do" in str(tokenize(source))
    with pytest.raises(DataError, match="--append.*--overwrite"):
        tokenize(["two"])
    with pytest.raises(DataError):
        tokenize(write_rows(tmp_path / "bad.jsonl", [{}]), overwrite=True)
    assert before.items() <= file_hashes(tmp_path / "out").items()
    (tmp_path / "out/arrays/mine.npy").write_text("the user's")
    summary = tokenize(["two"], overwrite=True)
    assert stored(summary) == expected_ids(tiny, ["two"])
    assert len(file_hashes(summary.path)) == len(before) + 1


def test_append_equals_one_run_and_knows_its_sources_by_content(tokenize, texts, tmp_path, small_units):
    first, second = write_texts(tmp_path / "in/1.jsonl", texts[:170]), write_texts(tmp_path / "2.jsonl", texts[170:])
    tokenize(first, val_ratio=0.2)
    appended = tokenize([first, second], val_ratio=0.2, append=True)
    assert appended.fingerprint == tokenize(texts, "at-once", val_ratio=0.2).fingerprint
    assert "2.jsonl, line 130" in shardmill.show(appended.path, -1) + shardmill.show(appended.path, -1, split="val")
    os.utime(first, (1, 1))
    for again in (first, shutil.copy(second, tmp_path / "moved.jsonl")):
        summary = tokenize(again, val_ratio=0.2, append=True)
        assert (summary.status, summary.fingerprint) == ("unchanged", appended.fingerprint)
        assert "Already in the dataset" in str(summary)
    first.write_text(first.read_text().replace("mill", "hill"))
    with pytest.raises(DataError, match="has changed since it was added"):
        tokenize(first, val_ratio=0.2, append=True)
    with pytest.raises(DataError, match="val_ratio"):
        tokenize(["new"], append=True)
    assert tokenize(shutil.move(first, tmp_path / "same-size.jsonl"), val_ratio=0.2, append=True).status == "appended"
    shardmill.verify(appended.path)


def test_an_append_knows_a_copy_under_another_name_in_another_format(tokenize, texts, tmp_path):
    source = write_texts(tmp_path / "a.jsonl", texts)
    tokenize(source)
    (tmp_path / "packed.jsonl.gz").write_bytes(gzip.compress(source.read_bytes()))
    pq.write_table(pa.table({"text": texts}), tmp_path / "table.parquet")
    begins_alike = write_texts(tmp_path / "other.jsonl", [texts[0], "more"])
    summary = tokenize([tmp_path / "packed.jsonl.gz", begins_alike, tmp_path / "table.parquet"], append=True)
    assert summary.ledger["written"] == len(texts) + 2
    assert "not added again" in str(summary)


def test_an_append_that_forgets_the_condition_is_refused(tokenize, tmp_path):
    first, second = (
        write_rows(tmp_path / f"{name}.jsonl", [{"text": f"{name}{n}", "n": n} for n in range(4)]) for name in "ab"
    )
    tokenize(first, where="n > 1")
    with pytest.raises(DataError, match="chosen by --where 'n > 1'.*--where true"):
        tokenize(second, append=True)
    assert tokenize(second, append=True, where="true").ledger["written"] == 6


def test_a_partly_taken_source_cannot_be_appended(tokenize, texts, tmp_path):
    source = write_texts(tmp_path / "a.jsonl", texts)
    tokenize(source, max_samples=5)
    for again in (source, shutil.copy(source, tmp_path / "copy.jsonl")):
        with pytest.raises(DataError, match="only partly taken"):
            tokenize(again, append=True)
    tokenize(source, "exact", max_samples=len(texts))
    assert tokenize(source, "exact", append=True).status == "unchanged"


def test_a_crash_during_append_leaves_the_old_dataset_whole(tokenize, tiny, texts, small_units, worked):
    summary = tokenize(texts[:5])
    worked.most = 4
    with pytest.raises(KeyboardInterrupt):
        tokenize(texts[5:], append=True)
    assert stored(summary) == expected_ids(tiny, texts[:5])
    shardmill.verify(summary.path)
    assert "A later job has done 3 of" in str(shardmill.info(summary.path))


def test_the_fingerprint_covers_content_alone(tokenize, texts, tmp_path):
    (zipped := tmp_path / "z.json.gz").write_bytes(gzip.compress(write_texts(tmp_path / "a", texts).read_bytes()))
    fingerprint = tokenize(texts).fingerprint
    assert tokenize(zipped, "zipped", engine="reference").fingerprint == fingerprint
    assert tokenize([texts[1], texts[0], *texts[2:]], "swapped").fingerprint != fingerprint


def test_an_output_in_use_is_refused(tokenize, tmp_path):
    with Output(Folder(str(tmp_path / "out"))), pytest.raises(ShardmillError, match="in use by another run"):
        tokenize(["a"])


def test_a_full_disk_is_a_clear_error_and_resumes(tiny, tmp_path):
    write_texts(tmp_path / "in/1.jsonl", ["a" * 2**20])
    write_texts(tmp_path / "in/2.jsonl", ["\x01" * 2**21])
    job = ("tokenize", tmp_path / "in", "--tokenizer", tiny, "--out", tmp_path / "out", "--workers", 0)
    assert "The disk is full" in run(*job, status=1, limits={resource.RLIMIT_FSIZE: 3 << 20}).stderr
    assert json.loads(run(*job, "--json").stdout)["resumed_units"] > 0


def test_append_refuses_a_moved_source_that_has_grown_or_is_read_otherwise(tokenize, texts, tmp_path):
    source = write_rows(tmp_path / "x/a.jsonl", [{"text": text, "de": "Mühle"} for text in texts[:9]])
    tokenize(source)
    with pytest.raises(DataError, match="now read with other options"):
        tokenize(source, text_field="de", append=True)
    with pytest.raises(DataError, match="y/a.jsonl has changed since .* as .*x/a.jsonl"):
        tokenize(write_texts(tmp_path / "y/a.jsonl", texts[:12]), append=True)
    assert tokenize(write_texts(tmp_path / "y/a.jsonl", texts[:9]), append=True).status == "unchanged"
    assert tokenize(write_texts(tmp_path / "z/a.jsonl", texts[9:12]), append=True).ledger["written"] == 12
