"""Stored sizes and the loader agree, also where an earlier release has stored them."""

import json
import shutil

import numpy as np
import pytest

import shardmill
from shardmill import DataError
from shardmill.loaders import AspectBuckets, ResumableLoader, TarImages, TarSamples
from tests.downloads import encoded, photo
from tests.helpers import HERE, ROOT, file_hashes, write_tar

SIDEWAYS = encoded(photo((80, 40)), orientation=6)
WIDE, TALL = encoded(photo((80, 40))), encoded(photo((40, 80)))


@pytest.fixture
def of_version_2(tmp_path):
    """Its sizes are those in the files."""
    shutil.copy(ROOT / "tests/stored/v2/pictures.tar", tmp_path)
    return shutil.copytree(ROOT / "tests/stored/v2/pictures", tmp_path / "pictures")


def widths(index):
    return TarSamples(index).attribute("width").tolist()


def test_sizes_are_upright_by_default(index_of):
    index = index_of([("a.jpg", SIDEWAYS)])
    shardmill.annotate(index, images=True, **HERE)
    assert widths(index) == [40] == [TarImages(index)[0][0].width]


def test_the_old_command_leaves_the_old_sizes(of_version_2):
    before = file_hashes(of_version_2)
    assert shardmill.annotate(of_version_2, images=True, **HERE).status == "unchanged"
    assert file_hashes(of_version_2) == before


def test_old_sizes_grow_by_their_own_settings_and_the_loader_agrees(of_version_2, tmp_path):
    before = widths(of_version_2)
    shardmill.index(write_tar(tmp_path / "b.tar", [("a.jpg", SIDEWAYS)]), out=of_version_2, append=True, **HERE)
    shardmill.annotate(of_version_2, images=True, **HERE)
    assert widths(of_version_2) == [*before, 80]
    images = TarImages(of_version_2)
    assert images.attribute("width").tolist() == [image.width for image, _ in images] == [16, 8, 8, 16, 40]
    shardmill.annotate(of_version_2, images=True, overwrite=True, **HERE)
    assert widths(of_version_2) == [16, 8, 8, 16, 40]


def test_a_selection_by_sizes_that_are_not_upright_needs_a_choice(index_of):
    index = index_of([("a.jpg", SIDEWAYS), ("b.jpg", WIDE), ("c.jpg", TALL)])
    shardmill.annotate(index, images=True, upright=False, **HERE)
    shardmill.select(index, name="wide", where="width > height", **HERE)
    shardmill.select(index, name="within", split="wide", where="readable", **HERE)
    shardmill.select(index, name="tall", where="not wide", **HERE)
    shardmill.select(index, name="good", where="readable", **HERE)
    for split in ("wide", "within"):
        with pytest.raises(DataError, match="'a' has its sides swapped.*Pass upright=False"):
            TarImages(index, split=split)
    assert [image.size for image, _ in TarImages(index, split="wide", upright=False)] == [(80, 40)] * 2
    assert [len(TarImages(index, split=split)) for split in ("tall", "good")] == [1, 3]
    shardmill.annotate(index, images=True, overwrite=True, **HERE)
    assert [image.size for image, _ in TarImages(index, split="wide")] == [(80, 40)]


def test_sizes_from_elsewhere_cannot_put_an_image_in_the_wrong_bucket(index_of):
    members = []
    for key, data, width in (("a", SIDEWAYS, 80), ("b", TALL, 40)):
        members += [(f"{key}.jpg", data), (f"{key}.json", json.dumps({"width": width, "height": 120 - width}).encode())]
    index = index_of(members)
    shardmill.annotate(index, keep=["json.width", "json.height"], **HERE)

    def shapes(**options):
        images = TarImages(index, np.array, **options)
        buckets = AspectBuckets(images, 1, pixels=128, multiple_of=8)
        return {pixels.shape[1:3] for pixels, _ in ResumableLoader(images, buckets)}

    with pytest.raises(DataError, match="'a' in .* lies crosswise.*upright=False"):
        shapes()
    assert shapes(upright=False) == {(8, 16), (16, 8)}
