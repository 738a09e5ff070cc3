"""Hugging Face datasets as plain files: on the Hub, saved to disk, or in memory."""

import json
import os
from typing import Any

from shardmill.formats.errors import DataError, listing
from shardmill.formats.storage import WORK, Folder, Source, discard, filesystem, stamp_of

_STAGED_BYTES = 256 << 20


def pin(url: str) -> str:
    """Tie an `hf://` URL to the commit that it means now."""
    if not url.startswith("hf://"):
        return url
    from huggingface_hub import HfApi

    try:
        path = filesystem(url).resolve_path(url)
        commit = HfApi().repo_info(path.repo_id, repo_type=path.repo_type, revision=path.revision).sha
    except OSError as error:
        raise DataError(f"{url} cannot be found on the Hub: {error}") from None
    prefix = "" if path.repo_type == "model" else f"{path.repo_type}s/"
    return f"hf://{prefix}{path.repo_id}@{commit}/{path.path_in_repo}".rstrip("/")


def hub_files(name: str, subset: str | None, split: str) -> tuple[list[Source], dict[str, Any]]:
    """A split's files at one commit, and the reading options of its dataset card. No data is fetched."""
    import datasets

    # Either would contact another host, and the Parquet export is not pinned to the commit.
    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = datasets.config.USE_PARQUET_EXPORT = False
    try:
        builder = datasets.load_dataset_builder(name, subset)
    except (OSError, ValueError, RuntimeError) as error:  # an unknown subset's message lists the known ones
        raise DataError(f"The dataset {name} cannot be opened: {error}") from None
    files = builder.config.data_files or {}
    if split not in files:
        raise DataError(f"The dataset {name} has no split {split!r}. It has {listing([str(s) for s in files])}.")
    urls = [str(url) for url in files[split]]
    parent = "hf://" + os.path.commonpath([os.path.dirname(url.removeprefix("hf://")) for url in urls])
    found = filesystem(parent).find(parent, detail=True)  # one listing, not one request a file
    details = [found[url.removeprefix("hf://")] for url in urls]
    sources = [Source(url, entry["size"], stamp_of(entry)) for url, entry in zip(urls, details, strict=True)]
    return sources, _card_options(name, builder.name, vars(builder.config))


def _card_options(name: str, builder: str, config: dict[str, Any]) -> dict[str, Any]:
    if unsupported := [option for option in ("field", "names", "column_names", "filters") if config.get(option)]:
        raise DataError(
            f"The card of {name} sets {listing(unsupported)}. Load it with `datasets` and pass that object."
        )
    options = {"encoding": config.get("encoding")}
    if builder == "csv":
        options["delimiter"] = config.get("delimiter") or config.get("sep")
        options["skip_lines"] = config.get("skiprows")
        options["quoting"] = config.get("quoting") != 3  # csv.QUOTE_NONE
    if builder == "text":
        options["separator"] = {"line": "\n", "paragraph": "\n\n"}.get(config.get("sample_by") or "line")
    return {option: value for option, value in options.items() if value is not None}


def saved_files(folder: Folder, split: str | None) -> tuple[list[str], list[str]] | None:
    """The files of a `save_to_disk` folder and the splits left out, or None for any other place."""
    others: list[str] = []
    try:
        if listed := folder.read("dataset_dict.json"):
            splits, split = json.loads(listed)["splits"], split or "train"
            if split not in splits:
                raise DataError(f"{folder.url} has no split {split!r}. Give --split one of {listing(splits)}.")
            others, folder = [f"{folder / other}/" for other in splits if other != split], Folder(folder / split)
        if b'"_data_files"' not in (state := folder.read("state.json") or b""):
            return None
        return [folder / entry["filename"] for entry in json.loads(state)["_data_files"]], others
    except (json.JSONDecodeError, KeyError, TypeError) as error:
        raise DataError(f"{folder.url} is a damaged save_to_disk folder: {error!r}") from None


def is_hub_object(value: object) -> bool:
    return type(value).__module__.startswith("datasets.")


def stage(dataset: Any, folder: Folder) -> list[Source]:
    """Write a `datasets.Dataset` where workers can read it, as selected, shuffled and filtered."""
    import pyarrow as pa

    if not hasattr(dataset, "iter"):
        raise DataError(f"A {type(dataset).__name__} has several splits. Pass one, such as dataset['train'].")
    sources, tables = [], dataset.with_format("arrow").iter(batch_size=256)
    for first in tables:
        path = folder.scratch()
        try:
            with pa.OSFile(path, "wb") as sink, pa.ipc.new_stream(sink, first.schema) as writer:
                writer.write_table(first.combine_chunks())
                while sink.tell() < _STAGED_BYTES and (table := next(tables, None)) is not None:
                    writer.write_table(table.combine_chunks())
            name = f"{WORK}/{Source.at(path).sha256()}.arrow"
            sources.append(Source(folder / name, os.path.getsize(path)))
            folder.publish(path, name)
        finally:
            discard(path)
    return sources
