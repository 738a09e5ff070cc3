"""`embed`: a bank computed by a Hugging Face vision or CLIP-style model."""

import importlib.metadata
import importlib.util
import os
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from shardmill.formats.arrays import Array, Lazy, pack_bytes, ranges
from shardmill.formats.attachments import Bank
from shardmill.formats.errors import DataError, ShardmillError, require
from shardmill.formats.faults import raise_if_machine_fault
from shardmill.formats.images import BadImage, decode_image
from shardmill.formats.ledger import Ledger
from shardmill.formats.storage import Source
from shardmill.formats.table import TableBuilder, write_shards
from shardmill.formats.tars import NONE, TarIndex
from shardmill.formats.waiting import patiently
from shardmill.jobs.frame.attaching import Attaching, dataset_to_attach_to
from shardmill.jobs.frame.build import Build
from shardmill.jobs.frame.stage import Receipt
from shardmill.jobs.options import EmbedOptions, VectorType
from shardmill.jobs.rows.estimate import describe_sources
from shardmill.jobs.tars.attach import LINKS, LinkedVectors, attach, vector_schema
from shardmill.jobs.tars.samples import SampleRange, sample_ranges

_UNIT_SAMPLES = 2048


@dataclass
class Encoder(Lazy):
    name: str
    revision: str | None
    trust_remote_code: bool

    def __call__(self, images: list[Any]) -> Array:
        """CLIP's projected features; else the model's pooled output; else its first token."""
        import torch

        processor, model, has_pooler = self._loaded
        with torch.inference_mode():
            inputs = processor(images=images, return_tensors="pt").to(model.device)
            output = getattr(model, "get_image_features", model)(**inputs)
            features = output if torch.is_tensor(output) else _features_in(output, has_pooler)
            return np.asarray(features.flatten(1).float().cpu().numpy())

    @cached_property
    def _loaded(self) -> tuple[Any, Any, bool]:
        import torch
        import transformers

        # By its own module: some releases demand torchvision for the package's name, though it can do without.
        from transformers.models.auto.image_processing_auto import AutoImageProcessor

        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        options = {"revision": self.revision, "trust_remote_code": self.trust_remote_code}
        try:
            processor = AutoImageProcessor.from_pretrained(self.name, **options)
            # AutoModel would load such a tower without its projection.
            saved_as = (transformers.AutoConfig.from_pretrained(self.name, **options).architectures or [""])[0]
            kind = getattr(transformers, saved_as if saved_as.endswith("VisionModelWithProjection") else "AutoModel")
            model, report = kind.from_pretrained(self.name, dtype=torch.float32, output_loading_info=True, **options)
        except Exception as error:  # transformers has no error type of its own
            raise_if_machine_fault(error)
            raise DataError(f"The model {self.name} cannot be loaded: {str(error).strip()}") from None
        # Weights that a checkpoint lacks are random. A classifier's checkpoint often lacks just the pooler.
        missing = sorted(report["missing_keys"])
        if random := [key for key in missing if "pooler" not in key]:
            raise DataError(f"The checkpoint of {self.name} lacks weights that its model needs, such as {random[0]}.")
        return processor, model.to("cuda" if torch.cuda.is_available() else "cpu").eval(), not missing


def _features_in(output: Any, has_pooler: bool) -> Any:
    pooled = output.get("image_embeds", output.get("pooler_output") if has_pooler else None)
    if pooled is not None:
        return pooled
    hidden = output["last_hidden_state"]
    has_tokens = hidden.dim() == 3  # a convolutional model has a map of features instead
    return hidden[:, 0] if has_tokens else hidden.mean((2, 3))


@dataclass
class EmbedWork:
    index: TarIndex
    encoder: Encoder
    dtype: VectorType
    batch_size: int

    def __call__(self, unit: SampleRange) -> Receipt:
        rows = np.arange(unit.start, unit.stop)
        members = self.index.image_members_between(unit.start, unit.stop)
        readable, blocks = members != NONE, []
        contents = self.index.read_in_order(rows[readable], members[readable])
        for low, high in ranges(0, len(rows), self.batch_size):
            images = []
            for at in low + np.flatnonzero(readable[low:high]):
                try:
                    images.append(decode_image(next(contents)))
                except BadImage:
                    readable[at] = False
            if images:
                blocks.append(self.encoder(images).astype(self.dtype))
        dropped = {
            "no image": int((members == NONE).sum()),
            "unreadable image": int((~readable & (members != NONE)).sum()),
        }
        ledger = Ledger(len(rows), int(readable.sum()), dropped)
        if not blocks:
            return Receipt(ledger=ledger)
        vectors, folder = np.concatenate(blocks), self.index.dataset.folder
        if not np.isfinite(vectors).all():
            raise DataError(f"{self.encoder.name} gives NaN or infinity in {self.dtype} for some of the {unit}.")
        keys, lengths = pack_bytes([self.index.keys[row].tobytes() for row in rows[readable].tolist()])
        columns = {"vector": vectors, "keys": keys, "key_ends": lengths}
        shards = {
            "vectors": write_shards(folder, vector_schema(self.dtype, vectors.shape[1]), columns),
            "links": write_shards(folder, LINKS, {"sample": rows[readable], "member": members[readable]}),
        }
        return Receipt(shards, ledger, facts={"width": vectors.shape[1]})


def embed_images(build: Build, options: EmbedOptions) -> None:
    require(importlib.util.find_spec("torch"), "embed needs PyTorch. Install shardmill's `torch` extra.")
    index = TarIndex(dataset_to_attach_to(build, "tars"), options.root)
    encoder, version = _pin(os.fspath(options.model), options.trust_remote_code)
    command = [encoder.name, version, options.dtype, options.batch_size]
    attaching = Attaching(
        build=build,
        dataset=index.dataset,
        name=options.name,
        kind=Bank,
        title=f"embed --name {options.name}",
        command=command,
        in_full=["embed", index.dataset.manifest.fingerprint, *command],
    )
    if not attaching.begin():
        return
    before: Bank | None = attaching.outgrown
    ledger = before.ledger if before else Ledger()
    units = [unit for unit in sample_ranges(index, _UNIT_SAMPLES) if unit.start >= ledger.read]
    if build.mode.dry_run:
        return build.planned(len(units), _estimate(index, encoder, options.dtype, len(index) - ledger.read))

    work = EmbedWork(index, encoder, options.dtype, options.batch_size)
    settings = [attaching.in_full, importlib.metadata.version("torch")]
    vectors = TableBuilder(build.folder, before.vectors.columns, before.vectors) if before else None
    links = TableBuilder(build.folder, LINKS, before.links if before else None)
    for receipt in build.receipts("embed", work, units, settings, gpu=True):
        ledger += receipt.ledger
        if receipt.shards:
            vectors = vectors or TableBuilder(build.folder, vector_schema(options.dtype, receipt.facts["width"]))
            vectors.add(receipt.shards["vectors"])
            links.add(receipt.shards["links"])
    if vectors is None:
        raise DataError(f"{build.folder.url} has no readable image.")
    linked = LinkedVectors(
        vectors=vectors.write(),
        links=links.write(),
        dtype=options.dtype,
        made_from=f"{encoder.name}@{encoder.revision}" if encoder.revision else encoder.name,
        ledger=ledger,
    )
    attach(attaching, index, linked)


def _estimate(index: TarIndex, encoder: Encoder, dtype: VectorType, samples: int) -> dict[str, Any]:
    from PIL import Image

    tars = map(index.tar, range(len(index.table.shards)))
    vector_bytes = encoder([Image.new("RGB", (224, 224))]).astype(dtype).nbytes
    plan = {"engine": encoder.name, "estimated_samples": samples, "estimated_output_bytes": samples * vector_bytes}
    return describe_sources({tar.url: tar.size for tar in tars}) | plan


def _pin(name: str, trust_remote_code: bool) -> tuple[Encoder, object]:
    """Every worker, and a resumed run, must load the same weights."""
    if os.path.isdir(name):
        files = sorted(entry.path for entry in os.scandir(os.path.abspath(name)) if entry.is_file())
        return Encoder(os.path.abspath(name), None, trust_remote_code), list(map(Source.at, files))
    from huggingface_hub import hf_hub_download

    try:
        config = patiently(f"Looking up the model {name}", lambda: hf_hub_download(name, "config.json"))
    except ShardmillError:
        raise
    except Exception as error:
        raise DataError(f"The model {name} cannot be found: {error}") from None
    commit = os.path.basename(os.path.dirname(config))
    return Encoder(name, commit, trust_remote_code), commit
