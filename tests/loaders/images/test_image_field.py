"""Which member of a sample is its image."""

import re

import numpy as np
import pytest

import shardmill
from shardmill import DataError, UsageError
from shardmill.loaders import AspectBuckets, ResumableLoader, TarImages, TarSamples
from tests.downloads import write_vectors
from tests.helpers import HERE, number_of, picture, write_tar


def png(number, size=(48, 40)):
    return picture(number, format="PNG", size=size)


def numbers(images):
    return [number_of(image) for image, _ in images]


# The masks are numbered from 20, and come first in every other sample.
MASKED = [
    member
    for n in range(4)
    for member in [(f"{n}.image.png", png(n)), (f"{n}.mask.png", png(20 + n, (10, 30)))][:: -1 if n % 2 else 1]
]
AMBIGUOUS = {
    "a depth map": [("0.depth.png", png(1)), ("0.rgb.png", png(2))],
    "masks in varying order": MASKED,
    "a mask without a name": [("0.image.jpg", picture(1)), ("0.png", png(2))],
    "two endings": [("0.jpg", picture(1)), ("0.png", png(2))],
    "a rare ending": [("0.jpg", picture(1)), ("0.tga", picture(2, format="TGA"))],
    "a mask without its photo": [("0.jpg", picture(1)), ("0.mask.png", png(2)), ("1.mask.png", png(3))],
    "few samples with images": [("0.txt", b""), ("1.txt", b""), ("2.jpg", picture(1)), ("2.png", png(2))],
}


@pytest.mark.parametrize("members", AMBIGUOUS.values(), ids=AMBIGUOUS)
def test_several_images_are_refused_until_one_is_named(index_of, members):
    index = index_of(members)
    with pytest.raises(DataError, match=r"unclear which member.*a\.tar has .*image_field="):
        TarImages(index, missing="drop")
    with pytest.raises(DataError, match="--image-field"):
        shardmill.annotate(index, images=True, **HERE)


@pytest.mark.parametrize(
    "members",
    [
        [("0.jpg", picture(0)), ("1.png", png(1))],
        [("0.final.jpg", picture(0)), ("1.v2.png", png(1))],
        [("0.mask.png", png(9)), ("0.jpg", picture(0)), ("1.png", png(1)), ("1.mask.png", png(9))],
        [("0.mask.png", png(9)), ("0.qoi", picture(0, format="QOI")), ("1.qoi", picture(1, format="QOI"))],
        [("0.jpg", picture(0)), ("0.h5", b""), ("0.mpg", b""), ("0.pdf", b""), ("1.jpg", picture(1)), ("1.eps", b"")],
    ],
)
def test_an_image_beyond_doubt_needs_no_field(index_of, members):
    assert numbers(TarImages(index_of(members))) == [0, 1]


def test_the_field_chooses_the_image_and_its_stored_size(index_of):
    index = index_of(MASKED)
    assert numbers(TarImages(index, image_field="image.png")) == [0, 1, 2, 3]
    assert numbers(TarImages(index, image_field="MASK.png", keys=["3", "0"])) == [23, 20]
    shardmill.annotate(index, images=True, image_field="mask.png", **HERE)
    assert TarImages(index, image_field="mask.png").attribute("width").tolist() == [10] * 4


def test_any_gives_what_the_index_lists(index_of):
    assert numbers(TarImages(index_of(MASKED), image_field="any")) == [0, 21, 2, 23]


@pytest.mark.parametrize("image_field", ["rgb.jpg,rgb.png", ["rgb.jpg", "rgb.png"]])
def test_of_several_fields_each_sample_gives_the_first_that_it_has(index_of, image_field):
    members = [("0.rgb.png", png(9)), ("0.rgb.jpg", picture(0)), ("1.depth.png", png(9)), ("1.rgb.png", png(1))]
    assert numbers(TarImages(index_of(members), image_field=image_field)) == [0, 1]


def test_no_other_image_stands_in_for_a_missing_one(index_of):
    index = index_of(AMBIGUOUS["a mask without its photo"])
    with pytest.raises(DataError, match="'1' has no image among its 'mask.png'"):
        TarImages(index, image_field="jpg")
    assert numbers(TarImages(index, image_field="jpg", missing="drop")) == [1]


@pytest.mark.parametrize(("image_field", "message"), [("rgb", "They have 'image.png', 'mask.png'"), (3, "is a field")])
def test_a_field_that_is_none_is_refused(index_of, image_field, message):
    with pytest.raises(UsageError, match=message):
        TarImages(index_of(MASKED), image_field=image_field)


def test_any_ending_that_pillow_knows_is_an_image(index_of):
    forms = [("jp2", "JPEG2000"), ("jpg", "JPEG2000"), ("jfif", "JPEG"), ("tga", "TGA"), ("pnm", "PPM"), ("pcx", "PCX")]
    index = index_of([(f"{n}.{ending}", picture(n, format=format)) for n, (ending, format) in enumerate(forms)])
    assert numbers(TarImages(index)) == list(range(6))
    shardmill.annotate(index, images=True, **HERE)
    assert TarSamples(index).attribute("width").tolist() == [48] * 6


def test_postscript_is_not_handed_to_another_program(index_of):
    with pytest.raises(DataError, match="it is no image"):
        TarImages(index_of([("a.jpg", picture(format="EPS"))]))[0]


def test_another_ending_needs_the_field(index_of):
    index = index_of([("0.img", png(4)), ("0.cap", b"cat")])
    with pytest.raises(DataError, match="no image among its 'img', 'cap'.*image_field="):
        TarImages(index)
    assert "--image-field" in str(shardmill.annotate(index, images=True, **HERE))
    mapped = TarImages(index, number_of, image_field="img", map=dict)
    assert mapped[0] == {"__key__": "0", "image": 4, "cap": b"cat"}


@pytest.mark.parametrize("split", ["train", "all"])
@pytest.mark.parametrize(
    ("members", "image_field"),
    [
        (MASKED, "image.png"),
        ([(f"{n}.{field}", png(n)) for n in range(4) for field in ("cap", "img")], "img"),
        ([(f"{n}.{'jp2' if n % 2 else 'png'}", png(n)) for n in range(4)], None),
    ],
)
def test_the_chosen_image_meets_its_samples_vector(index_of, tmp_path, members, image_field, split):
    index = index_of(members)
    shardmill.bank(index, write_vectors(tmp_path / "b.npz", "3719", [3, 7, 1, 9]), name="b", **HERE)
    shardmill.select(index, name="all", where="length > 0", **HERE)
    images = TarImages(index, banks=["b"], missing="drop", image_field=image_field, split=split)
    assert numbers(images) == images.targets["b"][:].ravel().tolist() == ([3, 1] if split == "train" else [1, 3])


def test_a_bank_of_samples_does_not_choose_among_their_images(index_of, tmp_path):
    index = index_of(MASKED)
    shardmill.bank(index, write_vectors(tmp_path / "b.npz", "01", [0, 1]), name="b", **HERE)
    with pytest.raises(DataError, match="image_field="):
        TarImages(index, banks=["b"])


def test_a_vector_of_one_image_never_meets_another(index_of, tmp_path):
    index, keys = index_of(MASKED), ["0.mask", "1.mask", "1.image", "0.image"]
    shardmill.bank(index, write_vectors(tmp_path / "b.npz", keys, [20, 21, 1, 0]), name="b", **HERE)
    for options, wanted in [
        ({}, [20, 21, 1, 0]),
        ({"image_field": "image.png"}, [1, 0]),
        ({"image_field": "mask.png", "keys": ["1", "2", "0"]}, [21, 20]),
        ({"keys": ["1.image", "0.mask"]}, [1, 20]),
    ]:
        images = TarImages(index, banks=["b"], missing="drop", **options)
        assert numbers(images) == images.targets["b"][:].ravel().tolist() == wanted


def test_the_sizes_of_another_image_are_refused(index_of):
    index = index_of(MASKED)
    shardmill.annotate(index, images=True, image_field="mask.png", **HERE)
    shardmill.select(index, name="tall", where="height > width", **HERE)
    images = TarImages(index, image_field="image.png")
    for attempt in (
        lambda: images.attribute("width"),
        lambda: AspectBuckets(images, 2),
        lambda: TarImages(index, image_field="image.png", split="tall"),
    ):
        with pytest.raises(DataError, match="width and height of its 'mask.png'.*image_field='mask.png'"):
            attempt()


def test_sizes_grow_with_the_field_that_they_were_made_with(index_of, tmp_path):
    index = index_of(MASKED[:4])
    shardmill.annotate(index, images=True, image_field="mask.png", **HERE)
    shardmill.index(write_tar(tmp_path / "b.tar", MASKED[4:]), out=index, append=True, **HERE)
    shardmill.annotate(index, images=True, **HERE)
    assert TarSamples(index).attribute("width").tolist() == [10] * 4
    with pytest.raises(DataError, match="--image-field mask.png.*--overwrite"):
        shardmill.annotate(index, images=True, image_field="image.png", **HERE)


@pytest.mark.parametrize(
    ("members", "options"),
    [(MASKED, {"image_field": "mask.png"}), ([("0.jp2", png(0)), ("1.png", png(1)), ("2.png", png(2))], {})],
)
def test_a_state_with_other_images_or_rows_is_refused(index_of, members, options):
    index = index_of(members)
    state = ResumableLoader(TarImages(index, missing="drop", image_field="any"), 1).state_dict()
    assert "image_field" not in state["dataset"], "as earlier releases saved it"
    with pytest.raises(DataError, match="image_field"):
        ResumableLoader(TarImages(index, missing="drop", **options), 1).load_state_dict(state)


def test_a_state_resumes_under_the_field_that_it_had_by_chance(index_of):
    index = index_of([(f"{n}.{field}", png(n)) for n in range(5) for field in ("depth.png", "rgb.png")])
    before, after = (ResumableLoader(TarImages(index, number_of, image_field=f), 1) for f in ("any", "depth.png"))
    next(iter(before))
    after.load_state_dict(before.state_dict())
    assert np.array_equal(list(after), list(before))


def test_show_describes_each_image_and_saves_the_one_that_the_file_names(index_of, tmp_path):
    index = index_of([*MASKED[:2], ("1.img", png(5)), ("1.cap", b"cat")])
    assert re.findall(r"PNG image of (\d+)", shardmill.show(index, 0) + shardmill.show(index, 1)) == ["48", "10", "48"]
    with pytest.raises(DataError, match=r"'image.png', 'mask.png'.*--save \S*out.mask.png"):
        shardmill.show(index, 0, save=tmp_path / "out.png")
    for row, name, wanted in [(0, "out.mask.png", MASKED[1][1]), (0, "image.png", png(0)), (1, "out.png", png(5))]:
        shardmill.show(index, row, save=tmp_path / name)
        assert (tmp_path / name).read_bytes() == wanted


def test_the_page_shows_each_of_a_samples_images(index_of, tmp_path):
    shardmill.info(index_of([*MASKED[:2], ("1.img", png(5))]), html=tmp_path / "page.html")
    labels = re.findall("<img .*?<strong>(.*?)<", (tmp_path / "page.html").read_text())
    assert labels == ["0.image.png, 48 x 40", "0.mask.png, 10 x 30", "1, 48 x 40"]
