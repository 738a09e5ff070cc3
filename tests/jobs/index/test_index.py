import io
import os
import shutil
import tarfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image

import shardmill
from shardmill import DataError
from shardmill.loaders import Mixture, TarImages, TarSamples
from tests.helpers import HERE, SAMPLES, number_of, picture, write_bank, write_samples, write_tar


@pytest.fixture
def index(tmp_path):
    for tar in range(2):
        write_samples(tmp_path / f"set/tars/cc-{tar:04d}.tar", range(tar * 5, tar * 5 + 5))
    return shardmill.index(tmp_path / "set/tars/cc-{0000..0001}.tar", out=tmp_path / "set/index", **HERE).path


def pairs(images, bank="b"):
    return [(number_of(image), int(images.targets[bank][row][0])) for image, row in images]


def test_members_group_into_samples_and_the_rest_is_counted(tmp_path):
    folder, link = tarfile.TarInfo("v1.0"), tarfile.TarInfo("link.jpg")
    folder.type, link.type = tarfile.DIRTYPE, tarfile.SYMTYPE
    names = ["README", "._a.jpg", "a.jpg", "b.jpg", "__meta__/c.jpg", "a.txt", "b.txt", "v1.0/a.seg.PNG"]
    write_tar(tmp_path / "a.tar", [(folder, b""), (link, b""), *((name, name.encode()) for name in names)])
    summary = shardmill.index(tmp_path / "a.tar", out=tmp_path / "index", **HERE)
    assert list(TarSamples(summary.path)) == [
        {"__key__": "a", "jpg": b"a.jpg", "txt": b"a.txt"},
        {"__key__": "b", "jpg": b"b.jpg", "txt": b"b.txt"},
        {"__key__": "v1.0/a", "seg.png": b"v1.0/a.seg.PNG"},
    ]
    assert summary.ledger["dropped"] == {"folder": 1, "link": 1, "not a sample's file": 3}
    assert summary.fields == {"jpg": 2, "seg.png": 1, "txt": 2}


def test_a_key_in_two_tars_is_indexed_twice_and_ambiguous(tmp_path):
    write_samples(tmp_path / "tars/a.tar", [0, 1])
    write_samples(tmp_path / "tars/b.tar", [0, 2])
    summary = shardmill.index(tmp_path / "tars", out=tmp_path / "index", **HERE)
    samples = TarSamples(summary.path)
    assert (len(samples), summary.duplicate_keys, samples.row("002")) == (4, 1, 3)
    with pytest.raises(KeyError, match="ambiguous.*a.tar.*b.tar"):
        samples.row("000")
    with pytest.raises(KeyError, match="no key"):
        samples["003"]
    with pytest.raises(DataError, match="ambiguous.*a.tar.*b.tar"):
        shardmill.bank(summary.path, write_bank(tmp_path / "b.pt", [0, 1]), name="b", **HERE)


def test_a_bad_tar_fails_or_is_skipped_and_can_be_appended_later(tmp_path):
    tars = [write_samples(tmp_path / f"tars/{n}.tar", [n]) for n in range(3)]
    whole, job = tars[1].read_bytes(), {"out": tmp_path / "index", **HERE}
    tars[1].write_bytes(whole[:1100])
    with pytest.raises(DataError, match=r"1.tar: it ends inside the header at byte 1,024[\s\S]*--skip-errors"):
        shardmill.index(tmp_path / "tars", **job)
    summary = shardmill.index(tmp_path / "tars", skip_errors=True, **job)
    assert (summary.resumed_units, len(summary.losses)) == (1, 1)
    tars[1].write_bytes(whole)
    shutil.copy(tars[0], tmp_path / "tars/copy.tar")
    shardmill.index(tmp_path / "tars", append=True, **job)
    samples = TarSamples(tmp_path / "index")
    assert [samples[key]["txt"] for key in ("000", "001", "002")] == [b"caption 0", b"caption 1", b"caption 2"]
    assert len(samples) == 3
    shardmill.verify(tmp_path / "index")


def test_index_and_tars_move_together_or_apart(index, tmp_path):
    shutil.move(tmp_path / "set", tmp_path / "moved")
    os.utime(tmp_path / "moved/tars/cc-0001.tar", (1, 1))
    assert TarSamples(tmp_path / "moved/index")[7]["txt"] == b"caption 7"
    shutil.move(tmp_path / "moved/tars", tmp_path / "elsewhere")
    with pytest.raises(DataError, match="root="):
        TarSamples(tmp_path / "moved/index")[7]
    assert TarSamples(tmp_path / "moved/index", root=tmp_path / "elsewhere")[7]["txt"] == b"caption 7"
    shardmill.verify(tmp_path / "moved/index", root=tmp_path / "elsewhere")


def test_a_tar_replaced_at_the_same_size_is_stale(index, tmp_path):
    size = (tar := tmp_path / "set/tars/cc-0001.tar").stat().st_size
    assert write_samples(tar, [9, 8, 7, 6, 5]).stat().st_size == size
    for check in (
        lambda: TarSamples(index)[5],
        lambda: TarImages(index, bad_images="substitute")[5],
        lambda: shardmill.verify(index),
    ):
        with pytest.raises(DataError, match="cc-0001.tar.*stale"):
            check()


def test_a_stale_tar_in_a_users_function_is_no_bad_row_to_skip(index, tmp_path):
    write_samples(tmp_path / "set/tars/cc-0001.tar", [9, 8, 7, 6, 5])
    (tmp_path / "rows.jsonl").write_text('{"row": 0}\n{"row": 5}\n')

    def caption(row):
        return {"caption": TarSamples(index)[row["row"]]["txt"]}

    with pytest.raises(DataError, match="cc-0001.tar.*stale"):
        shardmill.records(tmp_path / "rows.jsonl", map=caption, out=tmp_path / "out", skip_errors=True, **HERE)


def test_each_image_meets_its_own_vector(index, tmp_path):
    numbers = [9, 8, 7, 77, 6, 5, 3, 2, 1, 0]
    summary = shardmill.bank(index, write_bank(tmp_path / "b.pt", numbers), name="b", **HERE)
    assert summary.remarks == [
        "Samples without a vector: 1, such as '004'.",
        "Vectors without a sample: 1, such as '077'.",
    ]
    with pytest.raises(DataError, match="row 3: '077' has no image"):
        TarImages(index, banks=["b"])
    assert pairs(TarImages(index, banks=["b"], missing="drop")) == [(n, n) for n in numbers if n != 77]

    shardmill.bank(index, write_bank(tmp_path / "c.pt", [1, 4, 8, 9]), name="c", **HERE)
    both = TarImages(index, banks=["c", "b"], missing="drop")
    assert pairs(both, "b") == pairs(both, "c") == [(1, 1), (8, 8), (9, 9)]
    assert both.targets["b"][torch.tensor([2, 0])].tolist() == [[9] * 4, [1] * 4]
    assert both.targets["b"][0].dtype == torch.float16
    assert pairs(TarImages(index, banks=["b"], keys=["005", "001"])) == [(5, 5), (1, 1)]
    with pytest.raises(DataError, match="no sample for the keys '123'"):
        TarImages(index, keys=["005", "123"])
    with pytest.raises(DataError, match="'004' has no vector in the bank 'b'"):
        TarImages(index, banks=["c", "b"])
    shardmill.verify(index)


def test_banks_leave_the_fingerprint_and_survive_an_append(index, tmp_path):
    before, file = shardmill.info(index).fingerprint, write_bank(tmp_path / "b.pt", [3, 11])
    assert shardmill.bank(index, file, name="b", **HERE).fingerprint == before
    assert shardmill.bank(index, file, name="b", **HERE).status == "unchanged"
    shardmill.index(write_samples(tmp_path / "more.tar", [11]), out=index, append=True, **HERE)
    assert pairs(TarImages(index, banks=["b"], keys=["011", "003"], missing="drop")) == [(3, 3)]
    with pytest.raises(DataError, match="--overwrite"):
        shardmill.bank(index, write_bank(tmp_path / "other.pt", [3]), name="b", **HERE)
    shardmill.bank(index, file, name="b", **HERE)
    assert pairs(TarImages(index, banks=["b"])) == [(3, 3), (11, 11)]


def test_the_sample_files_with_numpy_keys(tmp_path):
    folder = shutil.copytree(SAMPLES / "tars", tmp_path / "tars")
    shutil.copy(folder / "features_0000.pt", folder / "all_concat.pt")
    shardmill.index(folder, out=tmp_path / "index", **HERE)
    shardmill.bank(tmp_path / "index", folder, name="b", expect_files=2, **HERE)
    images = TarImages(tmp_path / "index", banks=["b"])
    assert [int(images.key(row)) for row in range(5)] == images.targets["b"][:][:, 0].tolist() == [2, 0, 1, 5, 3]
    with pytest.raises(DataError, match="--expect-files is 3"):
        shardmill.bank(tmp_path / "index", folder, name="c", expect_files=3, **HERE)


@pytest.mark.parametrize("form", ["parquet", "npz", "npy", "datacomp", "bfloat16", "numpy1"])
def test_other_bank_files(index, tmp_path, form):
    numbers, options = [4, 1, 8], {}
    keys, vectors = [f"{n:03d}" for n in numbers], np.repeat(np.float32(numbers)[:, None], 3, 1)
    (folder := tmp_path / "bank").mkdir()
    if form == "parquet":
        pq.write_table(pa.table({"key": keys, "embedding": list(vectors)}), folder / "a.parquet")
    elif form == "npz":
        np.savez(folder / "a.npz", keys=keys, emb=vectors)
    elif form == "npy":
        np.save(folder / "a.npy", vectors)
        (folder / "a.keys.txt").write_bytes(b"\xef\xbb\xbf" + "\r\n".join(keys).encode())
    elif form == "datacomp":
        np.savez(folder / "a.npz", img=vectors, txt=vectors * 0)
        pq.write_table(pa.table({"uid": [f"u{n}" for n in numbers]}), folder / "a.parquet")
        options = {"key_field": "json.uid", "vector_column": "img"}
    elif form == "bfloat16":
        torch.save({"keys": np.array(keys), "emb": torch.tensor(vectors).bfloat16()}, folder / "features_0.pt")
    else:
        content = {"keys": list(np.array(keys)), "emb": torch.tensor(vectors)}
        torch.save(content, buffer := io.BytesIO(), _use_new_zipfile_serialization=False)
        (folder / "features_0.pt").write_bytes(buffer.getvalue().replace(b"numpy._core", b"numpy.core"))
    shardmill.bank(index, folder, name="b", **options, **HERE)
    images = TarImages(index, banks=["b"])
    assert pairs(images) == [(n, n) for n in numbers]
    assert images.targets["b"][0].dtype == (torch.bfloat16 if form == "bfloat16" else torch.float32)


def test_a_join_by_member_name_picks_that_member(tmp_path):
    write_tar(
        tmp_path / "a.tar", [("a.v2.jpg", picture(2)), ("a.jpg", picture(1)), ("b.V2.png", picture(3, format="PNG"))]
    )
    shardmill.index(tmp_path / "a.tar", out=tmp_path / "index", **HERE)
    np.savez(tmp_path / "b.npz", keys=["b.V2", "a", "a.v2", "a.v3"], emb=[[3.0], [1.0], [2.0], [9.0]])
    shardmill.bank(tmp_path / "index", tmp_path / "b.npz", name="b", **HERE)
    assert pairs(TarImages(tmp_path / "index", banks=["b"], missing="drop")) == [(3, 3), (1, 1), (2, 2)]
    assert pairs(TarImages(tmp_path / "index", banks=["b"], keys=["a.v2"])) == [(2, 2)]


class Payload:
    def __reduce__(self):
        return os.mkdir, ("unpickled",)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        (
            "features_0001.pt",
            {"keys": ["005", "006"], "emb": torch.zeros(1, 4).half()},
            "0001.pt has 2 keys and 1 vectors",
        ),
        ("features_0002.pt", {"keys": ["005"], "emb": torch.zeros(1, 4).half()}, "gap.*0002.pt"),
        (
            "features_0001.pt",
            {"keys": ["005"], "emb": torch.full((1, 4), torch.nan).half()},
            "0001.pt: .*'005' has NaN",
        ),
        (
            "features_0001.pt",
            {"keys": ["005"], "emb": torch.zeros(1, 5).half()},
            "0001.pt has float16 vectors of width 5",
        ),
        (
            "features_0001.pt",
            {"keys": ["001"], "emb": torch.zeros(1, 4).half()},
            "duplicate keys: '001'.*samples' begin '000'",
        ),
        ("features_0000.pt", {"keys": ["x/1"], "emb": torch.zeros(1, 4).half()}, "No key.*'x/1'.*'000'"),
        ("features_0001.pt", {"keys": [Payload()], "emb": torch.zeros(1, 4).half()}, "0001.pt cannot be read"),
    ],
)
def test_a_bad_bank_is_refused(index, tmp_path, monkeypatch, name, content, message):
    monkeypatch.chdir(tmp_path)
    write_bank(tmp_path / "bank/features_0000.pt", [0, 1])
    torch.save(content, tmp_path / "bank" / name)
    with pytest.raises(DataError, match=message):
        shardmill.bank(index, tmp_path / "bank", name="b", **HERE)
    assert not shardmill.info(index).banks
    assert not (tmp_path / "unpickled").exists()


@pytest.mark.parametrize("kind", ["dinov2", "clip", "classifier"])
def test_embed_gives_what_the_model_gives(tmp_path, kind):
    import transformers
    from transformers.models.auto.image_processing_auto import AutoImageProcessor

    name, size = (
        str(tmp_path / "model"),
        {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2},
    )
    if kind == "dinov2":
        model = transformers.AutoModel.from_pretrained(name := "facebook/dinov2-small")
    elif kind == "clip":
        (
            model := transformers.CLIPModel(transformers.CLIPConfig(text_config=size, vision_config=size))
        ).save_pretrained(name)
        transformers.CLIPImageProcessorPil().save_pretrained(name)
    else:
        (model := transformers.ViTForImageClassification(transformers.ViTConfig(**size))).save_pretrained(name)
        transformers.ViTImageProcessorPil().save_pretrained(name)
    pictures = [picture(3), picture(20, "L", "PNG"), picture(9)]
    write_tar(
        tmp_path / "a.tar",
        [("a.jpg", pictures[0]), ("bad.jpg", b"no"), ("b.png", pictures[1]), ("t.txt", b""), ("c.jpg", pictures[2])],
    )
    shardmill.index(tmp_path / "a.tar", out=tmp_path / "index", **HERE)
    summary = shardmill.embed(tmp_path / "index", model=name, name="e", batch_size=2, **HERE)
    assert summary.banks["e"]["dropped"] == {"no image": 1, "unreadable image": 1}

    inputs = AutoImageProcessor.from_pretrained(name)(
        [Image.open(io.BytesIO(p)).convert("RGB") for p in pictures], return_tensors="pt"
    )
    with torch.no_grad():
        call = model.eval().get_image_features if kind == "clip" else model.eval()
        wanted = model.vit(**inputs).last_hidden_state[:, 0] if kind == "classifier" else call(**inputs).pooler_output
    images = TarImages(tmp_path / "index", banks=["e"])
    assert [images.key(row) for row in range(3)] == ["a", "b", "c"]
    torch.testing.assert_close(images.targets["e"][:], wanted, atol=1e-3, rtol=1e-3)

    more = write_tar(tmp_path / "b.tar", [("d.jpg", pictures[2])])
    assert "not in the bank 'e'" in str(shardmill.index(more, out=tmp_path / "index", append=True, **HERE))
    summary = shardmill.embed(tmp_path / "index", model=name, name="e", batch_size=2, **HERE)
    assert (summary.units, summary.banks["e"]["samples_without_vector"]) == (1, 2)
    extended = TarImages(tmp_path / "index", banks=["e"]).targets["e"][:]
    torch.testing.assert_close(extended, wanted[[0, 1, 2, 2]], atol=1e-3, rtol=1e-3)


def test_banks_are_not_mixed_up(index, tmp_path):
    shardmill.bank(index, write_bank(tmp_path / "b.pt", [3]), name="b", **HERE)
    with pytest.raises(ValueError, match="whose `targets`"):
        Mixture([TarImages(index, banks=["b"]), TarImages(index)], [1, 1], 9)
