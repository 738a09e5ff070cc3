"""Opening a tokenizer with transformers, and taking from it all that a job needs, as plain data."""

import hashlib
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

import msgspec

from shardmill.base.errors import DataError
from shardmill.formats.dataset.manifest import AS_RUN, Vocabulary
from shardmill.formats.table import File
from shardmill.formats.table.digest import hash_json
from shardmill.jobs.tokenizer.reference import (
    SAVED,
    Files,
    files_as_saved,
    hash_of_files,
    ids_of,
    open_from_files,
    open_reference,
    original_files,
)
from shardmill.jobs.tokenizer.tokenizer_json import Config, as_json, is_run_as_written, read_config, steps_of

# These are part of every stored identity. Never change them.
_IDENTITY_PROBES = (
    "The mill turns all night, doesn't it? I'M sure.",
    " leading, trailing and  double   spaces \n\n\ttab\r\n",
    "1234567 3.14 x_1 = f(y);",
    "D\u00e9j\u00e0 e\u0301 \ufb01 \u0416\u0443\u043a \u6c34\u8eca\u304c\u56de\u308b\u3002 \U0001f600",
)
_REMOTE_CODE = "transformers_modules"  # the package into which transformers imports a model's own code
_ENCODING_METHODS = ("__call__", "_encode_plus", "_batch_encode_plus", "_convert_encoding")


@dataclass
class Inspection:
    """What transformers makes of a tokenizer's files."""

    files: Files  # as a dataset stores them. `AS_RUN` is among them, unless the class has Python code of its own
    files_hash: str  # the identity hashes the ids of a few strings, and an edit of the files might show only on others
    as_saved: bool  # whether tokenizer.json is run as it is written, in place of what AutoTokenizer builds
    may_depart_from_the_file: bool  # whether only their ids can show that the reference and tokenizer.json agree
    vocabulary: Vocabulary
    added_tokens: dict[str, int]
    special_ids: dict[str, int]
    leading_ids: list[int]  # the special tokens that it puts before a text, as it does at inference
    bos_id: int | None
    eos_id: int | None
    splits_special_tokens: bool


def inspect(name: str, trust_remote_code: bool, as_saved: bool | None) -> tuple[Inspection, Any, Files]:
    """Load a tokenizer. Also gives the reference, and the files as they were found.

    With `as_saved` None, tokenizer.json is run as written only if AutoTokenizer differs from it in a step.
    """
    reference = open_reference(name, trust_remote_code)
    files = originals = original_files(name, reference, trust_remote_code)
    config = _backend_config(reference)
    if as_saved is None and type(reference).__module__.startswith(_REMOTE_CODE):
        as_saved = False  # that code is what its authors saved
    saved = None if as_saved is False else read_config(files.get(SAVED, b""))
    if as_saved is None:
        as_saved = bool(config and saved and steps_of(saved) != steps_of(config))
    if as_saved:
        files = files_as_saved(name, files, reference)
        reference = open_from_files(files, trust_remote_code=False)
        config = _backend_config(reference)
    may_depart = saved is not None and not (config and is_run_as_written(saved, config))
    del saved  # a large vocabulary takes hundreds of megabytes in this form
    if config and config["model"].get("dropout"):
        raise DataError(f"The tokenizer {name} has BPE dropout, so its ids are random. Set `dropout` to null.")
    if config:
        files = files | {AS_RUN: as_json(config).encode()}

    added_tokens = {token.content: id_ for id_, token in reference.added_tokens_decoder.items()}
    special = {token.content for token in reference.added_tokens_decoder.values() if token.special}
    if config is None:  # such a class need not flag its tokens
        special.update(added_tokens.keys() & reference.all_special_tokens)
    inspection = Inspection(
        files=files,
        files_hash=hash_of_files(originals),
        as_saved=as_saved,
        may_depart_from_the_file=may_depart,
        vocabulary=_vocabulary(name, reference, config, files, sorted(added_tokens), special),
        added_tokens=added_tokens,
        special_ids={token: added_tokens[token] for token in sorted(special)},
        leading_ids=_leading_ids(reference),
        bos_id=reference.bos_token_id,
        eos_id=reference.eos_token_id,
        splits_special_tokens=bool(reference.split_special_tokens),
    )
    return inspection, reference, originals


def described(files: Files) -> dict[str, File]:
    """The files as a manifest lists them."""
    return {name: File(hashlib.sha256(data).hexdigest(), len(data)) for name, data in sorted(files.items())}


def _vocabulary(
    name: str, reference: Any, config: Config | None, files: Files, added_tokens: list[str], special: set[str]
) -> Vocabulary:
    if len(ids := reference.get_vocab()) <= len(reference.all_special_tokens):
        raise DataError(f"The tokenizer {name} has no vocabulary. Are its files missing?")
    merges = config["model"].get("merges", []) if config else []
    probes = [*_IDENTITY_PROBES, *(f"a {token} b{token}c" for token in added_tokens)]
    return Vocabulary(
        size=len(reference),
        id_limit=max(ids.values()) + 1,
        name=name,
        identity=hash_json([ids, merges, ids_of(reference, probes, bool(reference.split_special_tokens))]),
        pad_id=next((id_ for id_ in (reference.pad_token_id, reference.eos_token_id) if id_ is not None), 0),
        special_tokens={t: ids[t] for t in sorted(special.union(reference.all_special_tokens)) if t in ids},
        files=described(files),
    )


def _leading_ids(reference: Any) -> list[int]:
    framed = reference("a", return_special_tokens_mask=True)
    are_added = takewhile(bool, framed["special_tokens_mask"])
    return [id_ for id_, _ in zip(framed["input_ids"], are_added, strict=False)]


def _backend_config(reference: Any) -> Config | None:
    """The tokenizer.json that the reference runs, or None if its class does more than call its backend."""
    from transformers import TokenizersBackend

    kind = type(reference)
    if any(getattr(kind, name, None) is not getattr(TokenizersBackend, name, None) for name in _ENCODING_METHODS):
        return None
    # The post-processor only adds special tokens, which are not asked for, and trims offsets, which masks need whole.
    unused = {"truncation": None, "padding": None, "post_processor": None}
    return dict(msgspec.json.decode(reference.backend_tokenizer.to_str()), **unused)
