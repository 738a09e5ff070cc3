"""Choosing the workers' engine: the fastest that gives the reference's ids on the probes and the first real texts."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any

import msgspec

from shardmill.base.errors import DataError, ShardmillError
from shardmill.base.faults import raise_if_machine_fault
from shardmill.jobs.options import EngineChoice
from shardmill.jobs.tokenizer.engine import Engine, split_rows
from shardmill.jobs.tokenizer.fast import FastEngine
from shardmill.jobs.tokenizer.guard import Unsafe, fast_engine_for, probes
from shardmill.jobs.tokenizer.inspection import Inspection
from shardmill.jobs.tokenizer.reference import CONFIG, SAVED, difference_from_file, ids_of
from shardmill.jobs.tokenizer.special_text import aliases_of, renamed
from shardmill.jobs.tokenizer.tokenizer_json import Config, as_json

_FIRST_CHARACTERS = 4000  # of each real text


@dataclass
class Verdict:
    """The outcome of a trial."""

    engine: Engine
    reason: str | None = None  # why no fast engine was chosen
    injects_special_tokens: bool = False  # whether it is Python code that makes them of their text, whatever it is told
    holds_for_other_texts: bool = False  # whether a later job may take it without a trial of its own


@dataclass
class Trial:
    """Compares the engines with the `reference` of transformers, once. `plain` is the engine that runs its backend."""

    inspection: Inspection
    reference: Any
    plain: Engine
    special_as_text: bool

    def run(self, choice: EngineChoice, first_texts: list[str], for_masks: bool) -> Verdict:
        texts = [text[:_FIRST_CHARACTERS] for text in first_texts] + probes(list(self.inspection.added_tokens))
        config = msgspec.json.decode(self.plain.backend) if self.plain.backend else None
        finds_special_tokens = self._model_finds_special_tokens()
        aliased = (
            renamed(config, aliases_of(config)) if config and self.special_as_text and finds_special_tokens else None
        )
        try:
            fast, reason = self._fast_candidate(aliased or config, choice, for_masks), None
        except Unsafe as unsafe:
            fast, reason = None, str(unsafe)
        del config
        with ThreadPoolExecutor(1) as background:
            if fast:
                background.submit(fast.warm)  # a failure shows again when it encodes
            expected = ids_of(self.reference, texts, self.special_as_text)
            self._refuse_other_ids_than_the_files(dict(zip(texts, expected, strict=True)))
            del self.reference  # the workers' copy can then have its memory
            engine = self._reference_for_workers(texts, expected)
        if engine.backend is None:
            reason = reason or "its pipeline does not survive being saved and loaded"
            return Verdict(engine, reason, injects_special_tokens=finds_special_tokens)
        if aliased:
            engine = replace(engine, backend=as_json(aliased))
            expected = engine.reference_ids(texts)
        engine.fast = fast
        if fast and (difference := _difference(engine, texts, expected)):
            engine.fast = None
            return Verdict(engine, f"the fast engine {difference}")
        return Verdict(engine, reason, holds_for_other_texts=not self.inspection.may_depart_from_the_file)

    def _model_finds_special_tokens(self) -> bool:
        """Whether a special token's text becomes that token in spite of `split_special_tokens`, as with Unigram."""
        return any(
            id_ in ids_of(self.reference, [f"{token} a{token}b {token}"], special_as_text=True)[0]
            for token, id_ in self.inspection.special_ids.items()
            if id_ != self.reference.unk_token_id  # which the characters of its name may rightly give
        )

    def _fast_candidate(self, config: Config | None, choice: EngineChoice, for_masks: bool) -> FastEngine:
        """The fast engine to try. Raises `Unsafe`, with the reason, if there is none."""
        if config is None:
            raise Unsafe(f"{type(self.reference).__name__} tokenizes with its own Python code")
        if choice == "reference":
            raise Unsafe("--engine reference was given")
        fast = fast_engine_for(config, self.special_as_text)
        if for_masks and not fast.tokens_are_the_bytes:
            raise Unsafe("masks need the offsets of its tokens, which only the reference gives")
        return fast

    def _reference_for_workers(self, texts: list[str], expected: list[list[int]]) -> Engine:
        """An engine that runs the backend alone if that gives the `expected` ids, and else all of AutoTokenizer."""
        engine = replace(self.plain, special_as_text=self.special_as_text)
        if engine.backend is None or _difference(engine, texts, expected):
            engine = replace(engine, backend=None, files=self.inspection.files)
            if difference := _difference(engine, texts, expected):
                raise ShardmillError(f"A copy of {self.inspection.vocabulary.name} made from its files {difference}.")
        return engine

    def _refuse_other_ids_than_the_files(self, expected: dict[str, list[int]]) -> None:
        """Refuse a reference that has the steps of tokenizer.json and still gives other ids than that file."""
        found = self.inspection
        if not found.may_depart_from_the_file:
            return
        if difference := difference_from_file(found.files, self.reference, expected, self.special_as_text):
            advice = f"Check what its {CONFIG} sets" if found.as_saved else "Pass --tokenizer-as-saved to run that file"
            raise DataError(
                f"transformers does not run the {SAVED} of {found.vocabulary.name} as it is written: "
                f"{difference}. {advice}, or pass --no-tokenizer-as-saved for the ids of AutoTokenizer."
            )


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
