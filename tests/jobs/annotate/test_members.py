"""Attributes from an index's own members, and what the page and `show` make of them."""

import re
from pathlib import Path

import pytest

import shardmill
from shardmill import DataError, UsageError
from shardmill.formats.dataset import Dataset
from shardmill.formats.tars import index as tars
from shardmill.loaders import TarImages, TarSamples
from tests.downloads import encoded, photo, write_download
from tests.helpers import HERE, picture, run, write_bank, write_tar


@pytest.fixture
def reads(monkeypatch):
    """Each member that is read from a tar."""
    found, read = [], tars._content
    monkeypatch.setattr(tars, "_content", lambda *arguments: found.append(data := read(*arguments)) or data)
    return found


def values(index, name):
    return TarSamples(index).attribute(name).tolist()


def test_the_commands_of_the_manual(tmp_path):
    write_download(tmp_path / "d", range(20, 40), failed=[35], size=lambda n: (200 + 5 * n, 256 - n % 2))
    run("index", "d", "--out", "index", "--workers", "0", cwd=tmp_path)
    run("annotate", "index", "--keep", "json.similarity", "--images", "--workers", "0", cwd=tmp_path)
    where = "readable and similarity > 0.3 and least(width, height) >= 256"
    run("select", "index", "--name", "good", "--where", where, cwd=tmp_path)
    index = tmp_path / "index"
    assert [sample["txt"].decode() for sample in TarSamples(index, split="good")] == [
        f"n° {n}" for n in (32, 34, 36, 38)
    ]

    summary = shardmill.annotate(index, from_=tmp_path / "d", keep="again=similarity", **HERE)
    assert "Keys that only the files have: 1, such as '000000015'. Downloads that failed" in str(summary)
    assert values(index, "again") == values(index, "similarity")

    shardmill.select(index, name="held", fraction=0.3, **HERE)
    shardmill.select(index, name="rest", where="not held", **HERE)
    shardmill.bank(index, write_bank(tmp_path / "b.pt", range(20), "{:09d}"), name="b", **HERE)
    keys = []
    for split in ("held", "rest"):
        images, samples = TarImages(index, banks=["b"], split=split), TarSamples(index, split=split)
        assert [targets[0].item() for targets in images.targets["b"][:]] == [int(s["__key__"]) for s in samples]
        assert [image.width for image, _ in images] == [300 + 5 * int(sample["__key__"]) for sample in samples]
        keys += [sample["__key__"] for sample in samples]
    assert sorted(keys) == [sample["__key__"] for sample in TarSamples(index)]


def test_only_what_is_needed_is_read(tmp_path, reads):
    index = shardmill.index(write_download(tmp_path / "d", range(3)), out=tmp_path / "index", **HERE).path
    shardmill.annotate(index, keep="json.similarity", **HERE)
    assert [data[:1] for data in reads] == [b"{"] * 3

    reads.clear()
    job = {"keep": ["json.similarity", "caption=txt"], "images": True, **HERE}
    shardmill.annotate(index, **job)
    assert [data[:1] for data in reads] == [b"\xff", b"n"] * 3
    assert shardmill.annotate(index, **job).status == "unchanged"

    reads.clear()
    shardmill.index(write_download(tmp_path / "d", [7], 1, size=lambda _: (9, 5)), out=index, append=True, **HERE)
    shardmill.annotate(index, **job)
    assert len(reads) == 3
    assert values(index, "similarity") == [0, 0.01, 0.02, 0.07]
    assert values(index, "caption")[2:] == ["n° 2", "n° 7"]
    assert values(index, "width") == [48, 48, 48, 9]
    assert values(index, "height") == [40, 40, 40, 5]

    shardmill.prune(index, "height")
    shardmill.annotate(index, **job)
    assert values(index, "height") == [40, 40, 40, 5]
    assert "all is whole" in shardmill.verify(index)


def test_bad_and_missing_members_are_counted_and_named(index_of):
    whole = encoded(photo((300, 200)))
    index = index_of(
        [
            *[("a.jpg", whole), ("a.json", b'\xef\xbb\xbf{"meta": {"score": 1}}'), ("a.cls", b"3\n")],
            *[("cut.jpg", whole[:-2000]), ("cut.json", b'{"meta": {"score": 0.5}, "tags": []}')],
            *[("page.jpg", b"<html>"), ("page.json", b"<html>")],
            *[("text.json", b'{"meta": {"score": NaN}}'), ("bare.png", picture(format="PNG"))],
        ]
    )
    job = {"keep": ["json.meta.score", "label=cls"], "images": True, **HERE}
    with pytest.raises(DataError, match="a.tar, sample 'page': its 'json' is no JSON.*--skip-errors"):
        shardmill.annotate(index, **job)
    summary = shardmill.annotate(index, skip_errors=True, **job)
    assert summary.findings == {
        "lacking": {"score": 2, "label": 4},
        "unreadable": 2,
        "without_image": 1,
        "undecodable": 1,
    }
    assert re.search(r"cannot be read: 2, namely 'cut' in \S*a.tar, 'page' in", str(summary))
    assert values(index, "score") == [1, 0.5, None, None, None]
    assert values(index, "label")[:2] == [3, None]
    assert values(index, "readable") == [True, False, False, False, True]
    assert values(index, "width") == [300, None, None, None, 48]

    for options, error, message in [
        ({"keep": "json.scor"}, DataError, "No sample has 'json.scor'. The first one's json has 'meta'"),
        ({"keep": "json.tags"}, DataError, "sample 'cut': the field 'json.tags' is a list"),
        ({"keep": "similarity"}, UsageError, "names no member"),
        ({"keep": "jpg"}, UsageError, "names no member"),
        ({"keep": "json.width", "images": True}, UsageError, "my_width=json.width"),
        ({"images": True, "upright": False}, DataError, "--overwrite"),
        ({}, UsageError, "--keep, or pass --images"),
        ({"keep": "txt", "on": "key"}, UsageError, "go with --from"),
    ]:
        with pytest.raises(error, match=message):
            shardmill.annotate(index, skip_errors=True, **options, **HERE)


def test_options_for_other_files_are_refused(index_of):
    index = index_of([("a.txt", b"a cat")])
    with pytest.raises(UsageError, match="go with --from: --encoding"):
        shardmill.annotate(index, keep="txt", encoding="latin-1", **HERE)


def test_a_value_is_kept_as_text_where_that_is_asked_for(index_of):
    index = index_of([("a.json", b'{"id": 18446744073709551615}'), ("b.json", b'{"id": "x7"}'), ("c.json", b"{}")])
    shardmill.annotate(index, keep="json.id:text", **HERE)
    assert values(index, "id") == ["18446744073709551615", "x7", None]


def test_a_damaged_attribute_is_named_once_and_made_again(index_of):
    index = index_of([("a.jpg", picture(size=(64, 32))), ("a.txt", b"a cat")])
    job = {"keep": "txt", "images": True, **HERE}
    shardmill.annotate(index, **job)
    Path(index, Dataset.open(index).manifest.attributes["height"].splits["train"].list_name).unlink()
    [remark] = shardmill.annotate(index, **job).remarks
    assert remark.endswith("The attribute 'height' is being made again.")
    assert values(index, "height") == [32]
    assert "all is whole" in shardmill.verify(index)


def test_other_datasets_need_files(tokenize):
    with pytest.raises(UsageError, match="needs --from"):
        shardmill.annotate(tokenize(["a"]).path, images=True, **HERE)


def test_the_page_has_captions_and_a_plot_of_sizes(index_of, tmp_path):
    index = index_of(
        [
            *[("a.jpg", picture(size=(64, 32))), ("a.txt", b"<script>a cat</script>")],
            *[("b.jpg", picture(size=(64, 32))), ("b.json", b'{"caption": "a dog"}')],
            *[("c.jpg", picture(size=(16, 128))), ("c.json", b"[]"), ("c.cls", b"7"), ("d.jpg", b"no")],
        ]
    )
    for _ in range(2):
        shardmill.info(index, html=tmp_path / "page.html")
        page = (tmp_path / "page.html").read_text()
        assert re.findall("</strong>(.*?)</figcaption>", page) == [
            "&lt;script&gt;a cat&lt;/script&gt;",
            "a dog",
            "class 7",
            "",
        ]
        wide, tall = re.findall(r'<circle cx="(.*?)" cy="(.*?)" r=".*?"><title>(.*?)<', page)
        assert (wide[2], tall[2]) == ("64 x 32: 2", "16 x 128: 1")
        assert float(wide[0]) > float(tall[0])
        assert float(wide[1]) > float(tall[1])
        shardmill.annotate(index, images=True, **HERE)


def test_show_gives_an_images_size_and_saves_it(index_of, tmp_path):
    data = encoded(photo((60, 36)), orientation=6)
    index = index_of([("a.txt", b"x"), ("b.jpg", data), ("c.jpg", b"no")])
    printed = run("show", index, "--key", "b", "--save", tmp_path / "b.jpg").stdout
    assert "JPEG image of 60 x 36, stored sideways" in printed
    assert (tmp_path / "b.jpg").read_bytes() == data
    assert "not readable: it is no image" in shardmill.show(index, 2)
    with pytest.raises(DataError, match="'a' has no image"):
        shardmill.show(index, 0, save=tmp_path / "a.jpg")


def test_names_with_dots_that_fall_into_one_sample_are_warned_of(tmp_path):
    tar = write_tar(tmp_path / "a.tar", [(name, picture()) for name in ("v1.2_a.png", "v1.3_b.png", "c.png", "c.txt")])
    summary = shardmill.index(tar, out=tmp_path / "index", **HERE)
    assert summary.splits["train"]["rows"] == 2
    assert re.search("1 samples have several images.*'2_a.png', '3_b.png'.*first dot", str(summary))
    tar = write_tar(tmp_path / "b.tar", [("a.png", picture()), ("b.jpg", picture())])
    assert not shardmill.index(tar, out=tmp_path / "other", **HERE).remarks
