import hashlib
import json
import os
import pickle
import shutil
import struct
from itertools import chain
from pathlib import Path

import numpy as np
import pytest

import shardmill
from shardmill import DataError
from shardmill.loaders import (
    RandomWindows,
    Records,
    SftExamples,
    StepsCollator,
    TokenDocuments,
    TokenWindows,
    read_special_tokens,
)
from tests.helpers import (
    HERE,
    SAMPLES,
    expected_ids,
    file_hashes,
    run,
    save_tokenizer,
    stored,
    train_bpe,
    write_rows,
    write_texts,
)


def read_freqtok(folder, split):
    data = (folder / f"{split}.bin").read_bytes()
    magic, version, count, chunked, vocabulary, reserved = struct.unpack("<8sIQIII", data[:32])
    ids = np.frombuffer(data[32:], "<u2" if vocabulary < 65536 else "<u4")
    assert (magic, version, count, chunked, reserved) == (b"FREQTOK1", 1, len(ids), 0, 0)
    return ids.tolist()


def read_int32(folder, split):
    def sha256(name):
        return hashlib.sha256((folder / name).read_bytes()).hexdigest()

    settings = json.loads((folder / "dataset.json").read_text())
    assert (folder / settings["ready_marker"]).read_text() == sha256("dataset.json")
    assert settings["manifest_sha256"] == sha256(settings["manifest"])
    entries = settings[{"val": "validation"}.get(split, split)]
    assert all(entry["sha256"] == sha256(entry["path"]) for entry in entries)
    return [id_ for entry in entries for id_ in np.fromfile(folder / entry["path"], "<i4").tolist()]


def megatron_documents(folder, split):
    index, data = (folder / f"{split}.idx").read_bytes(), (folder / f"{split}.bin").read_bytes()
    magic, version, code, count, edges = struct.unpack("<9sQBQQ", index[:34])
    assert (magic, version, edges) == (b"MMIDIDX\0\0", 1, count + 1)
    assert np.frombuffer(index, "<i8", offset=34 + 12 * count).tolist() == list(range(edges))
    places = zip(
        np.frombuffer(index, "<i4", count, 34), np.frombuffer(index, "<i8", count, 34 + 4 * count), strict=True
    )
    return [np.frombuffer(data, {8: "<u2", 4: "<i4"}[code], length, offset).tolist() for length, offset in places]


def read_llmc(folder, split):
    ids = []
    for path in sorted(folder.glob(f"*_{split}_*.bin")):
        head = np.fromfile(path, "<i4", 256)
        shard = np.fromfile(path, {(20240520, 1): "<u2", (20240801, 7): "<u4"}[head[0], head[1]], offset=1024)
        assert (head[2], head[3:].any()) == (len(shard), False)
        ids += shard.tolist()
    return ids[1:] + ids[:1]  # the delimiter stands before each document


READERS = {
    "freqtok": read_freqtok,
    "int32": read_int32,
    "npy": lambda folder, split: np.load(folder / f"{split}.npy").tolist(),
    "megatron": lambda folder, split: list(chain(*megatron_documents(folder, split))),
    "llmc": read_llmc,
}


@pytest.fixture(scope="module", params=["uint16", "uint32"])
def dataset(request, tmp_path_factory, texts):
    folder, config = tmp_path_factory.mktemp("exchange"), json.loads(train_bpe().to_str())
    if request.param == "uint32":
        vocabulary = config["model"]["vocab"]
        vocabulary |= {f"filler{n}": n for n in range(len(vocabulary), 70000)}
        vocabulary["e"], vocabulary["filler69999"] = 69999, vocabulary["e"]
    tokenizer = save_tokenizer(json.dumps(config), folder / "t")
    parts = [write_texts(folder / f"{n}.jsonl", [f"{text} e" for text in texts[n::2]]) for n in range(2)]
    for part in parts:
        summary = shardmill.tokenize(part, tokenizer=tokenizer, out=folder / "set", val_ratio=0.2, append=True, **HERE)
    assert summary.tokenizer["dtype"] == request.param
    return summary


@pytest.mark.parametrize("format", READERS)
def test_exports_hold_the_stream_in_order_or_permuted(dataset, tmp_path, format):
    def export(out, **options):
        shardmill.export(dataset.path, format=format, out=tmp_path / out, shard_tokens=1001, **options, **HERE)
        return tmp_path / out

    plain, shuffled = export("plain"), export("shuffled", shuffle=0)
    for split in ("train", "val"):
        documents, ids = stored(dataset, split), np.array(READERS[format](shuffled, split))
        assert READERS[format](plain, split) == list(chain(*documents))
        permuted = [part.tolist() for part in np.split(ids, np.flatnonzero(ids == 0)[:-1] + 1)]
        assert permuted != documents
        assert sorted(permuted) == sorted(documents)
    assert file_hashes(export("again", shuffle=0)) == file_hashes(shuffled) != file_hashes(export("other", shuffle=1))
    assert sorted(path.name for path in tmp_path.iterdir()) == ["again", "other", "plain", "shuffled"]


@pytest.mark.parametrize("format", ["freqtok", "int32", "npy", "megatron"])
def test_imports_give_the_stream_back_and_can_be_appended_to(dataset, tmp_path, format, monkeypatch):
    monkeypatch.setattr("shardmill.jobs.import_._UNIT_BYTES", 3000)
    tokenizer = dataset.tokenizer["folder"]
    shardmill.export(dataset.path, format=format, out=tmp_path / "old", **HERE)
    summary = shardmill.import_(tmp_path / "old", format=format, out=tmp_path / "new", tokenizer=tokenizer, **HERE)
    for split in ("train", "val"):
        assert list(chain(*stored(summary, split))) == list(chain(*stored(dataset, split)))
    assert summary.boundaries == (summary.fingerprint == dataset.fingerprint) == (format == "megatron")
    if format != "megatron":
        with pytest.raises(DataError, match="without document boundaries"):
            TokenDocuments(summary.path)
    more = {
        "inputs": write_texts(tmp_path / "more.jsonl", ["more"]),
        "tokenizer": tokenizer,
        "val_ratio": 0,
        "append": True,
        **HERE,
    }
    assert stored(shardmill.tokenize(out=summary.path, **more))[-1:] == expected_ids(tokenizer, ["more"])
    shardmill.verify(summary.path)
    shardmill.import_(tmp_path / "old", format=format, out=tmp_path / "unknown", **HERE)
    shardmill.verify(tmp_path / "unknown")
    with pytest.raises(DataError, match="imported without --tokenizer"):
        shardmill.tokenize(out=tmp_path / "unknown", **more)


@pytest.mark.parametrize(
    ("format", "name", "change", "message"),
    [
        ("freqtok", "train.bin", lambda data: data[:-4], r"header counts [\d,]+ tokens, and its [\d,]+ bytes hold"),
        ("freqtok", "val.bin", lambda data: data[:-2] + b"\xff\xff", "outside the vocabulary"),
        ("npy", "train.npy", lambda data: data[:-4], "cut or damaged"),
        ("npy", "train.npy", lambda data: data[:20], "no .npy file"),
        ("int32", "train-00000.bin", lambda data: data[:-4], "outside its"),
        ("int32", "val-00000.bin", lambda data: b"\x05\0\0\0" + data[4:], "hash mismatch"),
        ("megatron", "train.bin", lambda data: data[:-4], "cut or damaged"),
        ("megatron", "val.idx", lambda data: data[:-8], "cut or damaged"),
        ("megatron", "val.idx", lambda data: data[:34] + b"\xff" + data[35:], "offsets do not follow"),
    ],
)
def test_a_cut_or_inconsistent_file_is_refused_by_name(dataset, tmp_path, format, name, change, message):
    shardmill.export(dataset.path, format=format, out=tmp_path / "old", **HERE)
    (tmp_path / "old" / name).write_bytes(change((tmp_path / "old" / name).read_bytes()))
    with pytest.raises(DataError, match=f"{name}.*{message}"):
        shardmill.import_(tmp_path / "old", format=format, out=tmp_path / "new", **HERE)


def test_megatron_documents_may_span_sequences(tmp_path):
    np.arange(6, dtype="<i4").tofile(tmp_path / "corpus.bin")
    arrays = np.int32([2, 1, 3]), np.int64([0, 8, 12]), np.int64([0, 2, 2, 3])
    (tmp_path / "corpus.idx").write_bytes(
        struct.pack("<9sQBQQ", b"MMIDIDX", 1, 4, 3, 4) + b"".join(a.tobytes() for a in arrays)
    )
    summary = shardmill.import_(tmp_path / "corpus", format="megatron", out=tmp_path / "out", **HERE)
    assert (stored(summary), summary.ledger["dropped"]) == ([[0, 1, 2], [3, 4, 5]], {"blank": 1})


@pytest.mark.parametrize("format", ["freqtok", "npy"])
def test_loaders_open_a_foreign_file_directly(dataset, tmp_path, format):
    [file, _] = shardmill.export(dataset.path, format=format, out=tmp_path / "old", **HERE).files
    assert TokenWindows(file, 16).batch(0, 50).equal(TokenWindows(dataset.path, 16).batch(0, 50))
    assert pickle.loads(pickle.dumps(RandomWindows(file, 16, 9)))[3][1].equal(RandomWindows(dataset.path, 16, 9)[3][1])


def test_the_freqtok_tools_command_gives_its_bytes(gpt2, tmp_path):
    flags = "--no-eos --val_ratio 0 --export freqtok --num_proc 0 --workers 0 --streaming"
    flags += " --max_samples 0 --max_tokens 0 --skip_errors"
    shutil.copy(SAMPLES / "freqtok/train.txt", tmp_path / "val.dat")
    run(
        "tokenize",
        "--files",
        SAMPLES / "freqtok/train.txt",
        tmp_path / "val.dat",
        "--tokenizer",
        gpt2,
        "--out",
        tmp_path / "out",
        *flags.split(),
    )
    assert (
        (tmp_path / "out/train.bin").read_bytes()
        == (tmp_path / "out/val.bin").read_bytes()
        == (SAMPLES / "freqtok/train.bin").read_bytes()
    )


def test_colliding_stems_are_refused(tokenize, tmp_path):
    with pytest.raises(DataError, match="both become the split 'x'"):
        tokenize((), files=[write_texts(tmp_path / name, ["a"]) for name in ("a/x.txt", "b/x.txt")])


def test_an_export_in_the_dataset_follows_appends(tokenize, tiny, tmp_path):
    tokenize(["one"], export="freqtok")
    tokenize(["two"], export="freqtok", append=True)
    tokenize(["three"], append=True)
    assert read_freqtok(tmp_path / "out", "train") == list(chain(*expected_ids(tiny, ["one", "two", "three"])))


@pytest.mark.parametrize(
    ("mode", "message"), [("append", "shardmill import .* --format freqtok"), ("overwrite", "did not write")]
)
def test_an_old_train_bin_is_never_overwritten(tokenize, tmp_path, mode, message):
    shutil.copytree(SAMPLES / "freqtok", tmp_path / "out")
    with pytest.raises(DataError, match=message):
        tokenize(["new"], export="freqtok", **{mode: True})
    assert (tmp_path / "out/train.bin").read_bytes() == (SAMPLES / "freqtok/train.bin").read_bytes()


def test_an_export_is_replaced_only_with_overwrite(dataset, tmp_path):
    def export(**options):
        return shardmill.export(dataset.path, format="llmc", out=tmp_path, **options, **HERE)

    assert [export(shard_tokens=999).status, export(shard_tokens=999).status] == ["written", "unchanged"]
    with pytest.raises(DataError, match="--overwrite"):
        export()
    export(overwrite=True)
    assert sorted(path.name for path in tmp_path.glob("*.bin")) == ["set_train_000001.bin", "set_val_000000.bin"]


def test_formats_refuse_what_they_cannot_hold(tokenize, tmp_path):
    path = tokenize(["a b c"], eos=False).path
    for options, message in (
        ({"format": "llmc"}, "delimiter"),
        ({"format": "npz"}, "not tars"),
        ({"format": "int32", "context_length": 99}, "no complete window"),
        ({"format": "int32", "vocab_size": 9}, "below 9"),
    ):
        with pytest.raises(DataError, match=message):
            shardmill.export(path, out=tmp_path / "export", **options, **HERE)
    assert not (tmp_path / "export").exists()


def test_npz_counts_the_samples_that_it_leaves_out(index_of, tmp_path):
    path = index_of([("a.jpg", b"1"), ("b.png", b"2"), ("c.seg.jpg", b"3"), ("d.txt", b"4")])
    assert "no .jpg: 2 samples" in str(shardmill.export(path, format="npz", out=tmp_path / "npz", **HERE))


def test_npz_equals_the_original_writers(tmp_path):
    shardmill.index(SAMPLES / "tars", out=tmp_path / "index", **HERE)
    [file] = shardmill.export(tmp_path / "index", format="npz", out=tmp_path, **HERE).files
    ours, theirs = np.load(file, allow_pickle=False), np.load(SAMPLES / "tars/jpg_offset_index.npz")
    assert {name: (a.dtype, a.tolist()) for name, a in ours.items()} == {
        name: (a.dtype, a.tolist()) for name, a in theirs.items()
    }


def test_steps_round_trip_and_refusals(tiny, tmp_path):
    def prepare(out, count):
        rows = [
            {"messages": [{"role": "user", "content": "q" * n}, {"role": "assistant", "content": "a" * n}] * count}
            for n in (1, 9)
        ]
        template = Path(__file__).parents[1] / "sft/templates/gemma.jinja"
        options = {"tokenizer": tiny, "chat_template": template, "max_length": 99, "val_ratio": 0, **HERE}
        return shardmill.sft(write_rows(tmp_path / f"{out}.jsonl", rows), out=tmp_path / out, **options)

    summary, folder = prepare("one", 1), tmp_path / "steps"
    shardmill.export(summary.path, format="steps", out=folder, **HERE)
    ids, starts, lengths = (np.load(folder / f"train_{name}.npy") for name in ("ids", "mask_start", "len"))
    assert (ids.shape, ids.dtype) == ((2, 99), np.uint16)
    assert [row[:length].tolist() for row, length in zip(ids, lengths, strict=True)] == [
        row[:-1] for row in stored(summary)
    ]
    assert starts.tolist() == [mask.index(1) for mask in stored(summary, column="mask")]
    assert read_special_tokens(folder)["<end_of_turn>"] == ids[0, lengths[0] - 1]
    imported = SftExamples(shardmill.import_(folder, format="steps", out=tmp_path / "back", **HERE).path)
    for examples in (imported, SftExamples(summary.path)):
        batch, mask_start = StepsCollator()(list(examples))
        assert (batch.tolist(), mask_start.tolist()) == (ids[:, : -(-lengths.max() // 8) * 8].tolist(), starts.tolist())

    with pytest.raises(DataError, match="two.jsonl, line 1 trains on several answers"):
        shardmill.export(prepare("two", 2).path, format="steps", out=tmp_path / "refused", **HERE)
    assert not list(tmp_path.glob("*refused*"))
    for wrong, message in (([5], "has 1 rows"), ([5, 100], "row 1 lies outside")):
        np.save(folder / "train_len.npy", wrong)
        with pytest.raises(DataError, match=f"train_len.npy.* {message}"):
            shardmill.import_(folder, format="steps", out=tmp_path / "bad", **HERE)


def test_swift_imports_plain_data_only(tmp_path):
    records = Records(shardmill.import_(SAMPLES / "swift-store", format="swift", out=tmp_path / "out", **HERE).path)
    assert records.length_list == [2, 3, 4, 5, 6, 7]
    assert records[0] == {"input_ids": [0, 1], "labels": [-100, 1], "length": 2}
    store = shutil.copytree(SAMPLES / "swift-store", tmp_path / "store")
    attack = f"cos\nmkdir\n(V{tmp_path}/ran\ntR.".encode()
    (store / "data-00000.bin").write_bytes(attack)
    with pytest.raises(DataError, match="data-00000.bin has .* it is cut"):
        shardmill.import_(store, format="swift", out=tmp_path / "cut", **HERE)
    (store / "data.idx").write_bytes(
        pickle.dumps({"idx": [0, len(attack)], "length": [1], "n_shard": 1, "shard_offset": [0]})
    )
    with pytest.raises(DataError, match="os.mkdir, and only plain data"):
        shardmill.import_(store, format="swift", out=tmp_path / "attack", **HERE)
    assert not os.path.exists(tmp_path / "ran")


def test_an_exported_file_that_was_changed_since_is_the_users(tokenize, tmp_path):
    tokenize(["one"], export="freqtok")
    (file := tmp_path / "out/train.bin").write_bytes(grown := file.read_bytes() + b"more")
    with pytest.raises(DataError, match="train.bin.*did not write"):
        tokenize(["two"], append=True)
    assert file.read_bytes() == grown


def test_exports_follow_an_import_and_renamed_tars(tmp_path):
    for ids in ([1, 2], [3, 4, 5]):
        np.save(tmp_path / "old.npy", ids)
        shardmill.import_(tmp_path / "old.npy", format="npy", out=tmp_path / "set", overwrite=True, **HERE)
        if ids == [1, 2]:
            shardmill.export(tmp_path / "set", format="npy", out=tmp_path / "set", **HERE)
        assert np.load(tmp_path / "set/train.npy").tolist() == ids
    for name in ("a.tar", "b.tar"):
        shardmill.index(
            shutil.copy(SAMPLES / "tars/shard-0000.tar", tmp_path / name), out=tmp_path / "i", overwrite=True, **HERE
        )
        [file] = shardmill.export(tmp_path / "i", format="npz", out=tmp_path / "i", **HERE).files
        assert np.load(file)["shards"].tolist() == [name]


def test_an_import_depends_on_every_file_that_it_reads(tmp_path):
    def differs_after(format, change):
        job = {"format": format, "out": tmp_path / format, **HERE}
        shardmill.import_(tmp_path, **job)
        change()
        with pytest.raises(DataError, match="other inputs"):
            shardmill.import_(tmp_path, **job)

    def describe(offset):
        (tmp_path / "dataset.json").write_text(
            json.dumps({"train": [{"path": "a", "offset_tokens": offset, "tokens": 2}]})
        )

    for name, values in (("ids", [[1, 2, 3]]), ("mask_start", [1]), ("len", [3])):
        np.save(tmp_path / f"train_{name}.npy", values)
    differs_after("steps", lambda: np.save(tmp_path / "train_mask_start.npy", np.int32([2])))
    np.int32([1, 2, 3]).tofile(tmp_path / "a")
    describe(0)
    differs_after("int32", lambda: describe(1))


def test_megatrons_own_names_keep_their_splits_and_claim_no_eos(dataset, tmp_path):
    for file in map(Path, shardmill.export(dataset.path, format="megatron", out=tmp_path / "old", **HERE).files):
        file.rename(file.with_stem(f"wiki_{file.stem}_text_document"))
    options = {"tokenizer": dataset.tokenizer["folder"], "out": tmp_path / "new", **HERE}
    assert shardmill.import_(tmp_path / "old", format="megatron", **options).fingerprint == dataset.fingerprint
    shardmill.tokenize(write_texts(tmp_path / "more.jsonl", ["more"]), append=True, **options)
    with pytest.raises(DataError, match="no known BOS or EOS"):
        shardmill.export(tmp_path / "new", format="llmc", out=tmp_path / "llmc", **HERE)


def test_a_list_of_datasets_is_refused_where_one_is_needed(tmp_path):
    with pytest.raises(shardmill.UsageError, match="One path or URL is needed here, not a list"):
        shardmill.export([tmp_path / "a", tmp_path / "b"], format="npy", out=tmp_path / "out")
