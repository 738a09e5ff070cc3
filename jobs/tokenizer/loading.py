"""Loading a tokenizer on the driver: its identity, the files that a dataset stores, and the engine for the workers."""

import hashlib
import json
import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cached_property
from itertools import takewhile
from typing import Any

import msgspec

from shardmill.base.errors import DataError, ShardmillError, require
from shardmill.base.faults import raise_if_machine_fault
from shardmill.formats.dataset.manifest import AS_RUN, Vocabulary
from shardmill.formats.dataset.output import Output
from shardmill.formats.table import File
from shardmill.formats.table.digest import hash_json
from shardmill.jobs.options import EngineChoice
from shardmill.jobs.tokenizer.engine import Engine, split_rows
from shardmill.jobs.tokenizer.fast import FastEngine
from shardmill.jobs.tokenizer.guard import Unsafe, fast_engine_for, probes
from shardmill.jobs.tokenizer.reference import (
    CONFIG,
    SAVED,
    difference_from_file,
    files_as_saved,
    hash_of_files,
    ids_of,
    in_a_folder,
    open_reference,
    original_files,
)
from shardmill.jobs.tokenizer.special_text import aliases_of, renamed
from shardmill.jobs.tokenizer.tokenizer_json import Config, as_json, read_config, steps_of
from shardmill.storage.location import Location

# These are part of every stored identity. Never change them.
_IDENTITY_PROBES = (
    "The mill turns all night, doesn't it? I'M sure.",
    " leading, trailing and  double   spaces \n\n\ttab\r\n",
    "1234567 3.14 x_1 = f(y);",
    "D\u00e9j\u00e0 e\u0301 \ufb01 \u0416\u0443\u043a \u6c34\u8eca\u304c\u56de\u308b\u3002 \U0001f600",
)
_REMOTE_CODE = "transformers_modules"  # the package into which transformers imports a model's own code
_PARTS_THAT_DECIDE_IDS = ("normalizer", "pre_tokenizer", "added_tokens", "model")
_ENCODING_METHODS = ("__call__", "_encode_plus", "_batch_encode_plus", "_convert_encoding")


class LoadedTokenizer:
    """A tokenizer on the driver. A job loads it, calls `choose_engine` for its workers, and ends with `store`.

    `reference` is the tokenizer of transformers, and `vocabulary` is what the manifest records of it.
    """

    def __init__(self, name: Location, trust_remote_code: bool = False, as_saved: bool | None = False) -> None:
        """With `as_saved` None, tokenizer.json is run as written only if AutoTokenizer differs from it in a step."""
        name = os.path.expanduser(name)
        reference = open_reference(name, trust_remote_code)
        self._files = original_files(name, reference, trust_remote_code)
        # The identity below hashes the ids of a few strings. An edit of these files might show only on others.
        self.files_hash = hash_of_files(self._files)
        self._config = _backend_config(reference)
        if as_saved is None and type(reference).__module__.startswith(_REMOTE_CODE):
            as_saved = False  # that code is what its authors saved
        self._saved = None if as_saved is False else read_config(self._files.get(SAVED, b""))
        if as_saved is None:
            as_saved = bool(self._config and self._saved and steps_of(self._saved) != steps_of(self._config))
        if as_saved:
            self._files = files_as_saved(name, self._files, reference)
            with in_a_folder(self._files) as folder:
                reference = open_reference(folder, trust_remote_code=False)
            self._config = _backend_config(reference)
        self.reference, self.as_saved = reference, as_saved
        self.options = {"tokenizer_as_saved": True} if as_saved else {}
        if self._config and self._config["model"].get("dropout"):
            raise DataError(f"The tokenizer {name} has BPE dropout, so its ids are random. Set `dropout` to null.")
        self._ids = ids = reference.get_vocab()
        if len(ids) <= len(reference.all_special_tokens):
            raise DataError(f"The tokenizer {name} has no vocabulary. Are its files missing?")

        backend = None
        if self._config:
            self._files[AS_RUN] = (backend := as_json(self._config)).encode()
        self.engine = self._plain_engine = Engine(backend, {}, trust_remote_code, bool(reference.split_special_tokens))
        self.engine_reason: str | None = None  # why no fast engine was chosen
        self.added_tokens = {token.content: id_ for id_, token in reference.added_tokens_decoder.items()}
        special = {token.content for token in reference.added_tokens_decoder.values() if token.special}
        if self._config is None:  # such a class need not flag its tokens
            special.update(self.added_tokens.keys() & reference.all_special_tokens)
        self.special_ids = {token: self.added_tokens[token] for token in sorted(special)}
        merges = self._config["model"].get("merges", []) if self._config else []
        identity_probes = [*_IDENTITY_PROBES, *(f"a {token} b{token}c" for token in sorted(self.added_tokens))]
        self.vocabulary = Vocabulary(
            size=len(reference),
            id_limit=max(ids.values()) + 1,
            name=name,
            identity=hash_json([ids, merges, ids_of(reference, identity_probes, self.engine.special_as_text)]),
            pad_id=next((id_ for id_ in (reference.pad_token_id, reference.eos_token_id) if id_ is not None), 0),
            special_tokens={t: ids[t] for t in sorted(special.union(reference.all_special_tokens)) if t in ids},
            files=_described(self._files),
        )

    def choose_engine(
        self, choice: EngineChoice, first_texts: list[str], special_as_text: bool = False, for_masks: bool = False
    ) -> Engine:
        """Set `engine` to the fastest that gives the reference's ids on the probes and on the first real texts."""
        texts = [text[:4000] for text in first_texts] + probes(list(self.added_tokens))
        aliased = None
        if self._config and special_as_text and self._model_finds_special_tokens():
            aliased = renamed(self._config, aliases_of(self._config))
        try:
            fast = self._fast_candidate(aliased or self._config, choice, special_as_text, for_masks)
            self.engine_reason = None
        except Unsafe as reason:
            fast, self.engine_reason = None, str(reason)
        with ThreadPoolExecutor(1) as background:
            if fast:
                background.submit(fast.warm)  # a failure shows again when it encodes
            expected = ids_of(self.reference, texts, special_as_text)
            self._refuse_other_ids_than_the_files(dict(zip(texts, expected, strict=True)), special_as_text)
            self.engine = self._reference_for_workers(texts, expected, special_as_text)
        if aliased and self.engine.backend:
            self.engine = replace(self.engine, backend=as_json(aliased))
            expected = self.engine.reference_ids(texts)
        if fast:
            self._take_if_exact(fast, texts, expected)
        return self.engine

    def _model_finds_special_tokens(self) -> bool:
        """Whether a special token's text becomes that token in spite of `split_special_tokens`, as with Unigram."""
        return any(
            id_ in ids_of(self.reference, [f"{token} a{token}b {token}"], special_as_text=True)[0]
            for token, id_ in self.special_ids.items()
            if id_ != self.reference.unk_token_id  # which the characters of its name may rightly give
        )

    @property
    def injects_special_tokens(self) -> bool:
        """Whether the chosen engine is Python code that makes special tokens of their text, whatever it is told."""
        return self.engine.backend is None and self._model_finds_special_tokens()

    def _fast_candidate(self, config: Config | None, choice: str, special_as_text: bool, for_masks: bool) -> FastEngine:
        """The fast engine to try. Raises `Unsafe`, with the reason, if there is none."""
        if config is None:
            raise Unsafe(f"{type(self.reference).__name__} tokenizes with its own Python code")
        if choice == "reference":
            raise Unsafe("--engine reference was given")
        fast = fast_engine_for(config, special_as_text)
        if for_masks and not fast.tokens_are_the_bytes:
            raise Unsafe("masks need the offsets of its tokens, which only the reference gives")
        return fast

    def _reference_for_workers(self, texts: list[str], expected: list[list[int]], special_as_text: bool) -> Engine:
        """An engine that runs the backend alone if that gives the `expected` ids, and else all of AutoTokenizer."""
        engine = replace(self._plain_engine, special_as_text=special_as_text)
        if engine.backend is None or _difference(engine, texts, expected):
            engine = replace(engine, backend=None, files=self._files)
            if difference := _difference(engine, texts, expected):
                raise ShardmillError(f"A copy of {self.vocabulary.name} made from its files {difference}.")
        return engine

    def _take_if_exact(self, fast: FastEngine, texts: list[str], expected: list[list[int]]) -> None:
        """Give `engine` this fast engine if it gives the `expected` ids, and else record why not."""
        if self.engine.backend is None:
            self.engine_reason = "its pipeline does not survive being saved and loaded"
            return
        self.engine.fast = fast
        if difference := _difference(self.engine, texts, expected):
            self.engine.fast, self.engine_reason = None, f"the fast engine {difference}"

    def describe_engine(self) -> dict[str, Any]:
        """The fields of the manifest that say which engine ran, and why."""
        return {
            "engine": self.engine.fast.name if self.engine.fast else "reference",
            "engine_reason": self.engine_reason,
        }

    def differs_from(self, tokenizer_json: bytes) -> bool:
        """Whether another tokenizer.json normalizes, splits or looks up text in another way than this tokenizer."""
        other = read_config(tokenizer_json)
        return bool(self._config and other and steps_of(other) != steps_of(self._config))

    @cached_property
    def leading_ids(self) -> list[int]:
        """The special tokens that the tokenizer puts before a text, as it does at inference."""
        framed = self.reference("a", return_special_tokens_mask=True)
        are_added = takewhile(bool, framed["special_tokens_mask"])
        return [id_ for id_, _ in zip(framed["input_ids"], are_added, strict=False)]

    def bos_id(self) -> int:
        """The token that the tokenizer puts before a text, or else the one that it calls BOS."""
        name, leading = self.vocabulary.name, self.leading_ids
        if len(leading) == 1:
            return leading[0]
        require(self.reference.bos_token_id is not None, f"{name} has no single BOS token. Leave out --bos.")
        return int(self.reference.bos_token_id)

    def eos_id(self, eos_token: str | None) -> int:
        """The id of `eos_token`, or of the tokenizer's own EOS if that is None."""
        eos_id = self.reference.eos_token_id if eos_token is None else self._ids.get(eos_token)
        known = ", ".join(list(self.vocabulary.special_tokens)[:8])
        require(
            eos_id is not None,
            f"{self.vocabulary.name} has no {'EOS token' if eos_token is None else f'token {eos_token!r}'}. Name one "
            f"of its tokens with --eos-token ({known}), or pass --no-eos.",
        )
        return int(eos_id)

    def store_templates(self, templates: dict[str, str]) -> None:
        """Make these the chat templates of the stored tokenizer."""
        config = json.loads(self._files.get(CONFIG, b"{}"))
        named = [{"name": name, "template": source} for name, source in templates.items()]
        config["chat_template"] = templates["default"] if templates.keys() == {"default"} else named
        self._files[CONFIG] = json.dumps(config, indent=2, ensure_ascii=False).encode()
        self._files.pop("chat_template.jinja", None)  # it would win
        self.vocabulary.files = _described(self._files)

    def store(self, output: Output) -> None:
        output.store_tokenizer(self.vocabulary, self._files)

    def _refuse_other_ids_than_the_files(self, expected: dict[str, list[int]], special_as_text: bool) -> None:
        """Refuse a reference that has the steps of tokenizer.json and still gives other ids than that file."""
        saved, config = self._saved, self._config
        if saved is None or (config and all(saved.get(part) == config[part] for part in _PARTS_THAT_DECIDE_IDS)):
            return  # comparing the JSON takes a fifth of the time of building a second tokenizer
        if difference := difference_from_file(self._files, self.reference, expected, special_as_text):
            advice = f"Check what its {CONFIG} sets" if self.as_saved else "Pass --tokenizer-as-saved to run that file"
            raise DataError(
                f"transformers does not run the {SAVED} of {self.vocabulary.name} as it is written: "
                f"{difference}. {advice}, or pass --no-tokenizer-as-saved for the ids of AutoTokenizer."
            )


def _described(files: dict[str, bytes]) -> dict[str, File]:
    return {name: File(hashlib.sha256(data).hexdigest(), len(data)) for name, data in sorted(files.items())}


def _difference(engine: Engine, texts: list[str], expected: list[list[int]]) -> str | None:
    """How an engine fails to give the `expected` ids, as a clause for a message. None if it gives them."""
    try:
        ids, lengths = engine.encode(texts)
    except Exception as error:
        raise_if_machine_fault(error)
        return f"fails on this tokenizer ({error})"
    for text, found, wanted in zip(texts, split_rows(ids, lengths), expected, strict=True):
        if found.tolist() != wanted:
            return f"differs from the reference on {text[:60]!r}"
    return None


def _backend_config(reference: Any) -> dict[str, Any] | None:
    """The tokenizer.json that the reference runs, or None if its class does more than call its backend."""
    from transformers import TokenizersBackend

    kind = type(reference)
    if any(getattr(kind, name, None) is not getattr(TokenizersBackend, name, None) for name in _ENCODING_METHODS):
        return None
    # The post-processor only adds special tokens, which are not asked for, and trims offsets, which masks need whole.
    unused = {"truncation": None, "padding": None, "post_processor": None}
    return dict(msgspec.json.decode(reference.backend_tokenizer.to_str()), **unused)
