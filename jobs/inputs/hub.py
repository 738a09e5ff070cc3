"""Hugging Face datasets as plain files: on the Hub, saved to disk, or in memory."""

import json
import os
import re
from collections.abc import Iterator
from itertools import chain
from typing import Any

from shardmill.base.errors import DataError, ShardmillError, listing
from shardmill.jobs.frame.merge import StagedCopy
from shardmill.storage.files import Source
from shardmill.storage.folder import WORK, Folder
from shardmill.storage.remote import filesystem, is_hub_bucket, is_on_hub, request, retried, stamp_of

_STAGED_BYTES = 256 << 20
# Options of a dataset card that would give other rows than ours, with the values at which they do not.
_NOT_FOLLOWED = {
    **dict.fromkeys(("names", "column_names", "filters", "comment", "escapechar"), (None,)),
    "header": (None, "infer"),
    "quotechar": (None, '"'),
}


def pin(url: str) -> str:
    """Tie an `hf://` URL to the commit that it means now. A bucket has no commits."""
    if not is_on_hub(url) or is_hub_bucket(url):
        return url
    from huggingface_hub import HfApi

    def look_up() -> str:
        path = filesystem(url).resolve_path(url)
        commit = path.revision
        if not re.fullmatch("[0-9a-f]{40}", commit):
            commit = HfApi().repo_info(path.repo_id, repo_type=path.repo_type, revision=path.revision).sha
        prefix = "" if path.repo_type == "model" else f"{path.repo_type}s/"
        return f"hf://{prefix}{path.repo_id}@{commit}/{path.path_in_repo}".rstrip("/")

    try:
        return retried("Looking up", url, look_up)
    except ShardmillError:
        raise
    except (OSError, ValueError) as error:
        raise DataError(f"{url} cannot be found on the Hub: {error}") from None


def hub_files(name: str, subset: str | None, split: str) -> tuple[list[Source], dict[str, Any]]:
    """A split's files at one commit, and the reading options of its dataset card. No data is fetched."""
    import datasets

    # Either would contact another host, and the Parquet export is not pinned to the commit.
    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = datasets.config.USE_PARQUET_EXPORT = False
    try:
        builder = retried("Opening", f"hf://datasets/{name}", lambda: datasets.load_dataset_builder(name, subset))
    except ShardmillError:
        raise
    except (OSError, ValueError, RuntimeError) as error:  # an unknown subset's message lists the known ones
        raise DataError(f"The dataset {name} cannot be opened: {error}") from None
    files = builder.config.data_files or {}
    if split not in files:
        raise DataError(f"The dataset {name} has no split {split!r}. It has {listing([str(s) for s in files])}.")
    urls = [str(url) for url in files[split]]
    parent = "hf://" + os.path.commonpath([os.path.dirname(url.removeprefix("hf://")) for url in urls])
    # One listing, not one request for each file.
    found = request("Listing", parent, lambda: filesystem(parent).find(parent, detail=True))
    details = [found[url.removeprefix("hf://")] for url in urls]
    sources = [Source(url, entry["size"], stamp_of(entry)) for url, entry in zip(urls, details, strict=True)]
    return sources, _card_options(name, builder.name, vars(builder.config))


def _card_options(name: str, builder: str, config: dict[str, Any]) -> dict[str, Any]:
    if unsupported := [option for option, usual in _NOT_FOLLOWED.items() if (config.get(option) or None) not in usual]:
        raise DataError(
            f"The card of {name} sets {listing(unsupported)}. Load it with `datasets` and pass that object."
        )
    options = {"encoding": config.get("encoding"), "rows_field": config.get("field")}
    if builder == "csv":
        options["delimiter"] = config.get("delimiter") or config.get("sep")
        options["skip_lines"] = config.get("skiprows")
        options["header"] = config.get("header", "infer") is not None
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


def stage(dataset: Any, folder: Folder, temporary: list[str]) -> Iterator[tuple[Source, StagedCopy]]:
    """Write a `datasets.Dataset` where workers can read it, as selected, shuffled and filtered.

    The files' names are added to `temporary`, for the caller to remove.
    """
    import pyarrow as pa

    if not hasattr(dataset, "iter"):
        raise DataError(f"A {type(dataset).__name__} has several splits. Pass one, such as dataset['train'].")
    rows, tables = 0, dataset.with_format("arrow").iter(batch_size=256)
    for first in tables:
        copy = StagedCopy(_label_of(dataset), rows_before=rows)
        with folder.scratch() as scratch:
            with pa.OSFile(scratch.path, "wb") as sink, pa.ipc.new_stream(sink, first.schema) as writer:
                for table in chain([first], tables):
                    writer.write_table(table.combine_chunks())
                    rows += len(table)
                    if sink.tell() >= _STAGED_BYTES:
                        break
            written = Source.at(scratch.path)
            name = f"{WORK}/{written.sha256()}.arrow"
            temporary.append(name)
            folder.publish(scratch.path, name)
        yield Source(folder / name, written.size), copy


def _label_of(dataset: Any) -> str:
    """As in `datasets.Dataset(imdb, train, fingerprint 5f3c...)`."""
    fingerprint = getattr(dataset, "_fingerprint", None)  # it changes with each filter, map and shuffle
    known = [dataset.info.dataset_name, dataset.split, fingerprint and f"fingerprint {fingerprint}"]
    return f"datasets.{type(dataset).__name__}({', '.join(str(part) for part in known if part)})"
