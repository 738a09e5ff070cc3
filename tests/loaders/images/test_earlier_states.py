"""A run that began before images were upright and on white goes on with the images that it had."""

import numpy as np
import pytest
from PIL import Image
from torch.utils.data import ConcatDataset, Subset

import shardmill
from shardmill import DataError
from shardmill.loaders import AspectBuckets, Mixture, ResumableLoader, Schedule, TarImages
from tests.downloads import encoded, photo
from tests.helpers import HERE, picture

SIDEWAYS, LOGO = encoded(photo((80, 40)), orientation=6), encoded(Image.new("RGBA", (8, 8)), "PNG")
EARLIER = {"upright": False, "background": None, "image_field": "any"}
WRAPPINGS = {
    "alone": lambda images: images,
    "in PyTorch's wrappers": lambda images: ConcatDataset([Subset(images, [1, 0]), images]),
    "in a mixture": lambda images: Mixture([images], [1], 4),
    "in a schedule": lambda images: Schedule({"a": images}, [(4, {"a": 1})]),
}


def seen(image):
    return image.width + 1000 * image.getpixel((0, 0))[0]


def as_released(loader):
    """Its state in the form of version 1, which says nothing of how images are prepared."""
    state = loader.state_dict() | {"version": 1}
    return state | {"past": loader.dataset.past(state["position"])} if isinstance(loader.dataset, Schedule) else state


@pytest.mark.parametrize("wrapped", WRAPPINGS.values(), ids=WRAPPINGS)
def test_it_keeps_its_images_through_further_checkpoints(index_of, wrapped):
    index = index_of([("a.jpg", SIDEWAYS), ("b.png", LOGO)])
    old, first, second, new = (ResumableLoader(wrapped(TarImages(index, seen, **o)), 1) for o in (EARLIER, {}, {}, {}))
    first.load_state_dict(as_released(old))
    second.load_state_dict(first.state_dict())
    wanted = list(old)
    assert np.array_equal(list(first), wanted)
    assert np.array_equal(list(second), wanted)
    assert not np.array_equal(list(new), wanted)


def test_a_new_state_is_refused_under_other_settings(index_of):
    index = index_of([("a.jpg", SIDEWAYS)])
    state = ResumableLoader(TarImages(index), 1).state_dict()
    for argument, value in (("upright", False), ("background", "red")):
        with pytest.raises(DataError, match=f"it has {argument}"):
            ResumableLoader(TarImages(index, **{argument: value}), 1).load_state_dict(state)


def test_other_buckets_name_the_argument_that_restores_them(index_of):
    index = index_of([("a.jpg", SIDEWAYS), ("b.jpg", picture(size=(80, 40)))])
    shardmill.annotate(index, images=True, upright=False, **HERE)

    def loader(**options):
        images = TarImages(index, seen, **options)
        return ResumableLoader(images, AspectBuckets(images, 1, pixels=128, multiple_of=8))

    old, resumed = loader(**EARLIER), loader(upright=False)
    with pytest.raises(DataError, match="give TarImages upright=False"):
        loader().load_state_dict(as_released(old))
    resumed.load_state_dict(as_released(old))
    assert np.array_equal(list(resumed), list(old))


@pytest.mark.parametrize("wrapped", WRAPPINGS.values(), ids=WRAPPINGS)
def test_other_rows_name_the_argument_that_restores_them(index_of, wrapped):
    index = index_of([("a.jfif", picture()), ("b.jpg", picture()), ("c.jpg", picture())])
    old, new = (ResumableLoader(wrapped(TarImages(index, seen, missing="drop", **o)), 1) for o in (EARLIER, {}))
    next(iter(old))
    with pytest.raises(DataError, match="give TarImages image_field='any'"):
        new.load_state_dict(as_released(old))
