import io
import json
import shutil
import threading
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from transformers.models.auto.image_processing_auto import AutoImageProcessor

import shardmill
from shardmill import DataError, MachineError, UsageError
from shardmill.formats.dataset import Dataset
from shardmill.formats.table.digest import hash_json
from shardmill.jobs.embed.encoder import Encoder
from shardmill.loaders import Mixture, TarImages, TarSamples
from tests.downloads import encoded, photo
from tests.helpers import HERE, write_tar

TINY = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 32}
PHOTOS = [encoded(photo((40 + n, 50), n)) for n in range(12)]


def saved(model, folder):
    model.save_pretrained(folder)
    transformers.ViTImageProcessorPil(size={"height": 32, "width": 32}).save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def vit(tmp_path_factory):
    torch.manual_seed(0)
    return saved(
        transformers.ViTModel(transformers.ViTConfig(**TINY, initializer_range=0.2)), tmp_path_factory.mktemp("vit")
    )


@pytest.fixture
def index(index_of):
    return index_of([(f"{n}.jpg", data) for n, data in enumerate(PHOTOS)])


def embedded(index, model, **options):
    shardmill.embed(index, model=model, name="e", overwrite=True, **options, **HERE)
    return TarImages(index, banks=["e"]).targets["e"][:]


def by_hand(folder, images, **options):
    inputs = AutoImageProcessor.from_pretrained(folder)(images, return_tensors="pt")
    with torch.no_grad():
        return transformers.AutoModel.from_pretrained(folder, **options)(**inputs)


def test_a_masked_autoencoder_sees_the_whole_image(index, tmp_path):
    model = saved(transformers.ViTMAEModel(transformers.ViTMAEConfig(**TINY, patch_size=8)), tmp_path / "mae")
    wanted = by_hand(model, [Image.open(io.BytesIO(data)) for data in PHOTOS], mask_ratio=0.0).last_hidden_state[:, 0]
    torch.testing.assert_close(vectors := embedded(index, model), wanted, atol=1e-5, rtol=1e-4)
    assert torch.equal(embedded(index, model), vectors)


def test_any_other_model_that_works_by_chance_is_refused(index, vit, monkeypatch):
    monkeypatch.setattr(
        transformers.models.vit.modeling_vit.ViTPooler, "forward", lambda _, x: torch.rand_like(x[:, 0])
    )
    with pytest.raises(DataError, match="another vector each time"):
        embedded(index, vit)


def test_one_back_end_prepares_the_images(index, vit, tmp_path, monkeypatch):
    from transformers.models.auto import image_processing_auto

    backends, load = [], image_processing_auto._load_class_with_fallback
    with monkeypatch.context() as patch:
        patch.setattr(image_processing_auto, "is_torchvision_available", lambda: True)
        patch.setattr(image_processing_auto, "_load_class_with_fallback", lambda m, b: backends.append(b) or load(m, b))
        embedded(index, vit)
    assert set(backends) == {"pil"}

    (folder := tmp_path / "dinov3").mkdir()
    transformers.DINOv3ViTModel(transformers.DINOv3ViTConfig(**TINY)).save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text(
        json.dumps({"image_processor_type": "DINOv3ViTImageProcessorFast"})
    )
    with pytest.raises(MachineError, match="pip install torchvision"):
        embedded(index, folder)


def test_images_are_prepared_while_the_model_runs_and_keep_their_order(index, vit, monkeypatch):
    wanted, prepare, start = embedded(index, vit, batch_size=5), Encoder.prepare, Encoder.start
    together, prepared = threading.Barrier(3, timeout=30), threading.Semaphore(0)

    def prepare_three_at_once(self, image):
        if threading.current_thread() is not threading.main_thread():
            together.wait()
            prepared.release()
        return prepare(self, image)

    def start_once_later_images_are_ready(self, batch):
        if len(batch) == 4 and not waited:
            waited.extend(prepared.acquire(timeout=30) for _ in range(12))
        return start(self, batch)

    waited = []
    monkeypatch.setattr(Encoder, "prepare", prepare_three_at_once)
    monkeypatch.setattr(Encoder, "start", start_once_later_images_are_ready)
    torch.testing.assert_close(embedded(index, vit, batch_size=4, decoders=3), wanted)
    assert waited == [True] * 12


@pytest.mark.parametrize("precision", ["float16", "bfloat16"])
def test_half_precision_is_close_and_a_different_command(index, vit, precision):
    full, half = embedded(index, vit), embedded(index, vit, precision=precision)
    assert 0 < (full - half).abs().max() < 0.05
    assert half.dtype == torch.float32
    with pytest.raises(DataError, match="--overwrite"):
        shardmill.embed(index, model=vit, name="e", **HERE)


def test_the_model_sees_what_the_loader_gives_and_bad_images_are_named(index_of, vit):
    clear = photo((40, 50)).convert("RGBA")
    clear.putalpha(Image.fromarray(np.tri(50, 40, dtype=np.uint8) * 255))
    sideways = encoded(photo((40, 50)), orientation=8)
    index = index_of([("a.png", encoded(clear, "PNG")), ("b.jpg", sideways), ("cut.jpg", sideways[:-300])])
    plain = embedded(index, vit, upright=False, background="none")
    summary = shardmill.embed(index, model=vit, name="e", overwrite=True, **HERE)
    assert "could not be read, and have no vector: 1, namely 'cut' in " in str(summary)
    images = TarImages(index, banks=["e"])
    torch.testing.assert_close(images.targets["e"][:], by_hand(vit, [image for image, _ in images]).pooler_output)
    assert ((images.targets["e"][:] - plain).abs().amax(1) > 0.01).all()


def test_a_bank_grows_with_another_batch_size(index, vit, tmp_path):
    before = embedded(index, vit, batch_size=5)
    shardmill.index(write_tar(tmp_path / "b.tar", [("x.jpg", PHOTOS[3])]), out=index, append=True, **HERE)
    assert shardmill.embed(index, model=vit, name="e", batch_size=2, **HERE).units == 1
    after = TarImages(index, banks=["e"]).targets["e"][:]
    assert torch.equal(after[:-1], before)
    assert torch.allclose(after[-1], before[3], atol=1e-5)


@pytest.fixture(scope="module")
def ijepa(tmp_path_factory):
    torch.manual_seed(0)
    return saved(transformers.IJepaModel(transformers.IJepaConfig(**TINY, patch_size=8)), tmp_path_factory.mktemp("j"))


def tokens_of(model, stored):
    return by_hand(model, [Image.open(io.BytesIO(data)).convert("RGB") for data in stored]).last_hidden_state


def test_a_model_without_a_class_token_gives_the_mean_of_its_patches(index, ijepa):
    torch.testing.assert_close(embedded(index, ijepa), tokens_of(ijepa, PHOTOS).mean(1))


@pytest.mark.parametrize(
    ("has_bfloat16", "is_as_version_2", "wanted"),
    [(True, False, torch.bfloat16), (False, False, torch.float16), (True, True, torch.float16)],
)
def test_a_gpu_computes_in_bfloat16_if_it_has_that(vit, monkeypatch, has_bfloat16, is_as_version_2, wanted):
    monkeypatch.setattr(Encoder, "is_on_a_gpu", True)
    monkeypatch.setattr(
        torch.cuda, "is_bf16_supported", lambda including_emulation: including_emulation or has_bfloat16
    )
    monkeypatch.setattr(torch, "autocast", lambda *arguments: arguments)
    encoder = replace(Encoder.pinned(str(vit), False, "auto"), is_as_version_2=is_as_version_2)
    assert encoder._at_its_precision() == ("cuda", wanted)


TWO_IMAGES = [(f"{n}.{field}", PHOTOS[2 * n + at]) for n in range(3) for at, field in enumerate(["a.jpg", "b.jpg"])]


def test_the_field_chooses_the_image_for_the_model_and_then_for_the_loader(index_of, vit):
    index = index_of(TWO_IMAGES)
    with pytest.raises(DataError, match="--image-field"):
        embedded(index, vit)
    vectors = embedded(index, vit, image_field="b.jpg")
    wanted = [Image.open(io.BytesIO(data)) for data in PHOTOS[1:6:2]]
    torch.testing.assert_close(vectors, by_hand(vit, wanted).pooler_output)
    assert [image.size for image, _ in TarImages(index, banks=["e"])] == [image.size for image in wanted]
    assert torch.equal(TarSamples(index, banks=["e"]).targets["e"][:], vectors)
    for other in ("a.jpg", "any"):
        with pytest.raises(DataError, match="vector of the 'b.jpg' of '0'.*image_field='b.jpg'"):
            TarImages(index, banks=["e"], image_field=other)


def test_images_with_rare_endings_get_vectors(index_of, vit):
    index = index_of([("a.txt", b""), ("a.jfif", PHOTOS[0]), ("b.txt", b""), ("c.jpg", PHOTOS[1])])
    wanted = by_hand(vit, [Image.open(io.BytesIO(data)) for data in PHOTOS[:2]]).pooler_output
    torch.testing.assert_close(embedded(index, vit), wanted)


SIDEWAYS, LOGO = encoded(photo((40, 50)), orientation=6), encoded(Image.new("RGBA", (40, 50)), "PNG")


def test_a_bank_records_its_settings_for_the_loader_and_for_its_growth(index_of, vit, tmp_path):
    index = index_of([("a.jpg", SIDEWAYS), ("b.png", LOGO)])
    before = embedded(index, vit, upright=False, background="red")
    shardmill.index(
        write_tar(tmp_path / "b.tar", [("c.jpg", SIDEWAYS), ("d.png", LOGO)]), out=index, append=True, **HERE
    )
    shardmill.embed(index, model=vit, name="e", **HERE)
    images = TarImages(index, banks=["e"])
    torch.testing.assert_close(images.targets["e"][:], before.repeat(2, 1))
    assert (images[0][0].size, images[1][0].getpixel((0, 0))) == ((40, 50), (255, 0, 0))
    for argument, value in (("upright", True), ("background", "white")):
        with pytest.raises(DataError, match=f"Leave out {argument}="):
            TarImages(index, banks=["e"], **{argument: value})
        with pytest.raises(DataError, match="--overwrite"):
            shardmill.embed(index, model=vit, name="e", **{argument: value}, **HERE)


def test_banks_of_differently_prepared_images_need_a_choice(index_of, vit):
    index = index_of([("a.jpg", SIDEWAYS)])
    for name, upright in (("e", True), ("f", False)):
        shardmill.embed(index, model=vit, name=name, upright=upright, **HERE)
    with pytest.raises(DataError, match="'e' with upright=True and the bank 'f' with upright=False"):
        TarImages(index, banks=["e", "f"])
    assert TarImages(index, banks=["e", "f"], upright=False)[0][0].size == (40, 50)


def as_version_2_stored_it(index, model, later_options):
    """It knew a bank by these two hashes, and recorded nothing else."""
    manifest, encoder = Dataset.open(index).manifest, Encoder.pinned(str(model), False, "auto")
    bank, first = manifest.banks["e"], [encoder.name, encoder.version, "float32"]
    bank.made_from, bank.embedding, bank.command = encoder.name, None, hash_json([*first, *later_options])
    bank.options = {}
    bank.request = hash_json([manifest.fingerprint, ["embed", manifest.fingerprint, *first, 32, *later_options]])
    Path(index, "manifest.json").write_bytes(manifest.encode())


@pytest.mark.parametrize("flags", [{}, {"upright": True, "background": (255, 255, 255)}])
def test_a_bank_of_version_2_is_kept_and_grows_as_it_began(index_of, ijepa, tmp_path, flags):
    index = index_of([("a.jpg", PHOTOS[0])])
    embedded(index, ijepa)
    as_version_2_stored_it(index, ijepa, list(flags.items()))
    assert shardmill.embed(index, model=ijepa, name="e", **flags, **HERE).status == "unchanged"
    for name, data in (("b.jpg", SIDEWAYS), ("c.png", LOGO)):
        shardmill.index(write_tar(tmp_path / f"{name}.tar", [(name, data)]), out=index, append=True, **HERE)
        assert shardmill.embed(index, model=ijepa, name="e", **flags, **HERE).units == 1
    images = TarImages(index, banks=["e"])
    sideways, logo = images[1][0], images[2][0]
    assert (sideways.width, logo.getpixel((0, 0))[0]) == ((50, 255) if flags else (40, 0))
    torch.testing.assert_close(images.targets["e"][1:], by_hand(ijepa, [sideways, logo]).last_hidden_state[:, 0])


def test_a_bank_of_version_2_is_served_with_the_images_that_it_saw(index_of, vit):
    index = index_of([("0.a.jpg", SIDEWAYS), ("0.b.jpg", PHOTOS[1])])
    embedded(index, vit, image_field="a.jpg", upright=False)
    as_version_2_stored_it(index, vit, [])
    for image_field in (None, "b.jpg"):
        with pytest.raises(DataError, match="image_field='any'"):
            TarImages(index, banks=["e"], image_field=image_field)
    assert TarImages(index, banks=["e"], image_field="a.jpg")[0][0].size == (40, 50)
    assert TarImages(index, banks=["e"], image_field="any", upright=True)[0][0].size == (50, 40)


def test_a_mixture_refuses_banks_of_different_models(index, vit, ijepa, tmp_path):
    embedded(index, vit)
    embedded(other := shutil.copytree(index, tmp_path / "other"), ijepa)
    with pytest.raises(UsageError, match="banks 'e' are from different models"):
        Mixture([TarImages(each, banks=["e"]) for each in (index, other)], [1, 1], 9)
