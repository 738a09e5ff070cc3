import io
import json
import threading

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from transformers.models.auto.image_processing_auto import AutoImageProcessor

import shardmill
from shardmill import DataError, MachineError
from shardmill.jobs.tars.encoder import Encoder
from shardmill.loaders import TarImages
from tests.helpers import HERE, write_tar
from tests.images.downloads import encoded, photo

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
    assert 0 < (full - half).abs().max() < 0.05 and half.dtype == torch.float32
    with pytest.raises(DataError, match="--overwrite"):
        shardmill.embed(index, model=vit, name="e", **HERE)


def test_the_model_sees_what_the_loader_gives_and_bad_images_are_named(index_of, vit):
    clear = photo((40, 50)).convert("RGBA")
    clear.putalpha(Image.fromarray(np.tri(50, 40, dtype=np.uint8) * 255))
    sideways = encoded(photo((40, 50)), orientation=8)
    index = index_of([("a.png", encoded(clear, "PNG")), ("b.jpg", sideways), ("cut.jpg", sideways[:-300])])
    plain, options = embedded(index, vit), {"upright": True, "background": "white"}
    summary = shardmill.embed(index, model=vit, name="e", overwrite=True, **options, **HERE)
    assert "could not be read, and have no vector: 1, namely 'cut' in " in str(summary)
    images = TarImages(index, banks=["e"], **options)
    torch.testing.assert_close(images.targets["e"][:], by_hand(vit, [image for image, _ in images]).pooler_output)
    assert ((images.targets["e"][:] - plain).abs().amax(1) > 0.01).all()


def test_a_bank_grows_with_another_batch_size(index, vit, tmp_path):
    before = embedded(index, vit, batch_size=5)
    shardmill.index(write_tar(tmp_path / "b.tar", [("x.jpg", PHOTOS[3])]), out=index, append=True, **HERE)
    assert shardmill.embed(index, model=vit, name="e", batch_size=2, **HERE).units == 1
    after = TarImages(index, banks=["e"]).targets["e"][:]
    assert torch.equal(after[:-1], before) and torch.allclose(after[-1], before[3], atol=1e-5)
