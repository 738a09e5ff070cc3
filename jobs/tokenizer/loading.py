"""Loading the reference on the driver: its identity, its files, and the engine that is shown to agree with it."""

import dataclasses
import hashlib
import json
import os
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from itertools import takewhile
from typing import Any

import msgspec
import numpy as np

from shardmill.base.errors import DataError, ShardmillError, require
from shardmill.base.faults import raise_if_machine_fault
from shardmill.formats.dataset.manifest import AS_RUN, Vocabulary
from shardmill.formats.dataset.output import Output
from shardmill.formats.table import File
from shardmill.formats.table.digest import hash_json
from shardmill.jobs.options import EngineChoice
from shardmill.jobs.tokenizer.engine import Engine
from shardmill.jobs.tokenizer.fast import FastEngine
from shardmill.jobs.tokenizer.guard import Unsafe, fast_engine_for, probes
from shardmill.jobs.tokenizer.reference import (
    CONFIG,
    SAVED,
    files_as_saved,
    in_a_folder,
    is_saved_as_run,
    open_reference,
    original_files,
    saved_encoder,
    short_example,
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
_REMOTE_CODE = "transformers_modules"  # the package into which transformers imports it
_ENCODING_METHODS = ("__call__", "_encode_plus", "_batch_encode_plus", "_convert_encoding")


class LoadedTokenizer:
    def __init__(self, name: Location, trust_remote_code: bool = False, as_saved: bool | None = False) -> None:
        """With `as_saved` None, tokenizer.json is run as written if AutoTokenizer would differ from it in a step."""
        name = os.path.expanduser(name)
        reference = open_reference(name, trust_remote_code)
        self._files = original_files(name, reference, trust_remote_code)
        # The identity below is of ids on a few strings. An edit of these files might show on others.
        self.files_hash = hash_json([hashlib.sha256(self._files.get(n, b"")).hexdigest() for n in (SAVED, CONFIG)])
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
        self.engine = Engine(backend, {}, trust_remote_code, bool(reference.split_special_tokens))
        self.engine_reason: str | None = None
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
            identity=hash_json([ids, merges, self._reference_ids(identity_probes)]),
            pad_id=next((id_ for id_ in (reference.pad_token_id, reference.eos_token_id) if id_ is not None), 0),
            special_tokens={t: ids[t] for t in sorted(special.union(reference.all_special_tokens)) if t in ids},
            files=_described(self._files),
        )

    def choose_engine(
        self, choice: EngineChoice, first_texts: list[str], special_as_text: bool = False, for_masks: bool = False
    ) -> Engine:
        """Take the fastest engine that gives the reference's ids on the probes and on the first real texts."""
        require(choice in ("auto", "reference"), "--engine is auto or reference.")
        self.engine = dataclasses.replace(self.engine, special_as_text=special_as_text)
        texts = [text[:4000] for text in first_texts] + probes(list(self.added_tokens))
        config, needs_aliases = self._config, special_as_text and self._model_finds_special_tokens()
        if config and needs_aliases:
            config = renamed(config, aliases_of(config))
        fast, self.engine_reason = None, None
        try:
            fast = self._fast_candidate(config, choice, for_masks)
        except Unsafe as reason:
            self.engine_reason = str(reason)
        with ThreadPoolExecutor(1) as beside:
            if fast:
                beside.submit(fast.warm)  # a failure shows again when it encodes
            expected = self._reference_ids(texts)
            self._compare_with_saved(texts, expected)
            self._check_the_workers_copy(texts, expected)
        if needs_aliases and self.engine.backend:
            self.engine, _ = self.engine.aliased
            expected = self.engine.reference_ids(texts)
        if fast:
            self._take_if_exact(fast, texts, expected)
        return self.engine

    def _model_finds_special_tokens(self) -> bool:
        """Whether a special token's text can become that token even where it is passed to the model as text."""
        options = {"add_special_tokens": False, "split_special_tokens": True}
        return any(
            id_ in self.reference(f"{token} a{token}b {token}", **options)["input_ids"]
            for token, id_ in self.special_ids.items()
            if id_ != self.reference.unk_token_id  # which the characters of its name may rightly give
        )

    @property
    def plants_special_tokens(self) -> bool:
        """Whether the chosen engine is Python code that makes special tokens of their text, whatever it is told."""
        return self.engine.backend is None and self._model_finds_special_tokens()

    def _fast_candidate(self, config: Config | None, choice: EngineChoice, for_masks: bool) -> FastEngine:
        if config is None:
            raise Unsafe(f"{type(self.reference).__name__} tokenizes with its own Python code")
        if choice == "reference":
            raise Unsafe("--engine reference was given")
        fast = fast_engine_for(config, self.engine.special_as_text)
        if for_masks and not fast.tokens_are_the_bytes:
            raise Unsafe("masks need the offsets of its tokens, which only the reference gives")
        return fast

    def _check_the_workers_copy(self, texts: list[str], expected: list[list[int]]) -> None:
        """Where the backend alone does not give the reference's ids, workers load AutoTokenizer from the files."""
        self.engine.fast = None
        if self._config is None or _difference(self.engine, texts, expected):
            self.engine = dataclasses.replace(self.engine, backend=None, files=self._files)
            if difference := _difference(self.engine, texts, expected):
                raise ShardmillError(f"A copy of {self.vocabulary.name} made from its files {difference}.")

    def _take_if_exact(self, fast: FastEngine, texts: list[str], expected: list[list[int]]) -> None:
        if self.engine.backend is None:
            self.engine_reason = "its pipeline does not survive being saved and loaded"
            return
        self.engine.fast = fast
        if difference := _difference(self.engine, texts, expected):
            self.engine.fast, self.engine_reason = None, f"the fast engine {difference}"

    def describe_engine(self) -> dict[str, Any]:
        return {
            "engine": self.engine.fast.name if self.engine.fast else "reference",
            "engine_reason": self.engine_reason,
        }

    def differs_from(self, tokenizer_json: bytes) -> bool:
        """Whether that tokenizer normalizes, splits or looks up text in another way than this one."""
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
        """The id of that token, or of the tokenizer's own EOS."""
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

    def _compare_with_saved(self, texts: list[str], expected: list[list[int]]) -> None:
        """Refuse a reference that has the steps of tokenizer.json and still gives other ids."""
        if self._saved is None or (self._config and is_saved_as_run(self._saved, self._config)):
            return
        saved = saved_encoder(self._files, self.reference, self.engine.special_as_text)
        differing = (text for text, ids in zip(texts, expected, strict=True) if saved and saved(text) != ids)
        if saved is None or (text := next(differing, None)) is None:
            return
        example = short_example(text, saved, lambda part: self._reference_ids([part])[0])
        advice = f"Check what its {CONFIG} sets" if self.as_saved else "Pass --tokenizer-as-saved to run that file"
        raise DataError(
            f"transformers does not run the {SAVED} of {self.vocabulary.name} as it is written: {example!r:.200} gives "
            f"{self._reference_ids([example])[0]!r:.200}, and by that file {saved(example)!r:.200}. {advice}, or pass "
            "--no-tokenizer-as-saved for the ids of AutoTokenizer."
        )

    def _reference_ids(self, texts: list[str]) -> list[list[int]]:
        options = {"add_special_tokens": False, "split_special_tokens": self.engine.special_as_text, "verbose": False}
        return [self.reference(text, **options)["input_ids"] for text in texts]


def _described(files: dict[str, bytes]) -> dict[str, File]:
    return {name: File(hashlib.sha256(data).hexdigest(), len(data)) for name, data in sorted(files.items())}


def _difference(engine: Engine, texts: list[str], expected: list[list[int]]) -> str | None:
    try:
        ids, lengths = engine.encode(texts)
    except Exception as error:
        raise_if_machine_fault(error)
        return f"fails on this tokenizer ({error})"
    for text, found, wanted in zip(texts, np.split(ids, lengths.cumsum()[:-1]), expected, strict=True):
        if found.tolist() != wanted:
            return f"differs from the reference on {text[:60]!r}"
    return None


def _backend_config(reference: Any) -> dict[str, Any] | None:
    """What the reference runs, unless its class does more than call its `tokenizers` backend."""
    from transformers import TokenizersBackend

    kind = type(reference)
    if any(getattr(kind, name, None) is not getattr(TokenizersBackend, name, None) for name in _ENCODING_METHODS):
        return None
    # The post-processor only adds special tokens, which are not asked for, and trims offsets, which masks need whole.
    unused = {"truncation": None, "padding": None, "post_processor": None}
    return dict(msgspec.json.decode(reference.backend_tokenizer.to_str()), **unused)
