"""A tokenizer on the driver: its identity, the files that a dataset stores, and the engine for the workers."""

import json
import os
from functools import cached_property
from typing import Any

from shardmill.base.errors import UsageError
from shardmill.formats.dataset.manifest import AS_RUN
from shardmill.formats.dataset.output import Output
from shardmill.jobs.options import EngineChoice
from shardmill.jobs.tokenizer.engine import Engine
from shardmill.jobs.tokenizer.inspection import Inspection, described, inspect
from shardmill.jobs.tokenizer.memo import Memo
from shardmill.jobs.tokenizer.reference import CONFIG, open_from_files, open_reference
from shardmill.jobs.tokenizer.tokenizer_json import read_config, steps_of
from shardmill.jobs.tokenizer.trial import Trial, Verdict
from shardmill.storage.location import Location


class LoadedTokenizer:
    """A job loads its tokenizer with this, calls `choose_engine` for its workers, and ends with `store`.

    `vocabulary` is what the manifest records. `reference` is the tokenizer of transformers: it takes seconds to open,
    and a job that does not ask for it goes without if the machine has seen this tokenizer before.
    """

    def __init__(self, name: Location, trust_remote_code: bool = False, as_saved: bool | None = False) -> None:
        """With `as_saved` None, tokenizer.json is run as written only if AutoTokenizer differs from it in a step."""
        self._name = name = os.path.expanduser(name)
        self._memo = Memo(name, as_saved, is_enabled=not trust_remote_code)  # such code may read anything
        found: Inspection | None = self._memo.recall("inspection")
        if found is None:
            found, self.reference, originals = inspect(name, trust_remote_code, as_saved)
            self._memo.confirm(originals)
            self._memo.keep(found, "inspection")
        self._found, self.vocabulary, self.files_hash = found, found.vocabulary, found.files_hash
        self.as_saved, self.options = found.as_saved, {"tokenizer_as_saved": True} if found.as_saved else {}
        self.added_tokens, self.special_ids, self.leading_ids = found.added_tokens, found.special_ids, found.leading_ids
        self.splits_special_tokens = found.splits_special_tokens
        backend = found.files[AS_RUN].decode() if AS_RUN in found.files else None
        self._plain_engine = Engine(backend, {}, trust_remote_code, found.splits_special_tokens)
        self._verdict = Verdict(self._plain_engine)

    @cached_property
    def reference(self) -> Any:
        if self.as_saved:
            return open_from_files(self._found.files, trust_remote_code=False)
        return open_reference(self._name, self._plain_engine.trust_remote_code)

    @property
    def engine(self) -> Engine:
        """The one that was last chosen, and until then one that runs the reference."""
        return self._verdict.engine

    @property
    def engine_reason(self) -> str | None:
        """Why no fast engine was chosen."""
        return self._verdict.reason

    @property
    def injects_special_tokens(self) -> bool:
        """Whether the chosen engine is Python code that makes special tokens of their text, whatever it is told."""
        return self._verdict.injects_special_tokens

    def choose_engine(
        self, choice: EngineChoice, first_texts: list[str], special_as_text: bool = False, for_masks: bool = False
    ) -> Engine:
        """Set `engine` to the fastest that has given the reference's ids, in this job's trial or in an earlier one."""
        label = "engine", choice, special_as_text, for_masks
        if (verdict := self._memo.recall(*label)) is None:
            trial = Trial(self._found, self.reference, self._plain_engine, special_as_text)
            del self.reference  # so that the trial can free it
            if (verdict := trial.run(choice, first_texts, for_masks)).holds_for_other_texts:
                self._memo.keep(verdict, *label)
        self._verdict = verdict
        return self.engine

    def describe_engine(self) -> dict[str, Any]:
        """The fields of the manifest that say which engine ran, and why."""
        return {
            "engine": self.engine.fast.name if self.engine.fast else "reference",
            "engine_reason": self.engine_reason,
        }

    def differs_from(self, tokenizer_json: bytes) -> bool:
        """Whether another tokenizer.json normalizes, splits or looks up text in another way than this tokenizer."""
        own, other = read_config(self._found.files.get(AS_RUN, b"")), read_config(tokenizer_json)
        return bool(own and other and steps_of(other) != steps_of(own))

    def bos_id(self) -> int:
        """The token that the tokenizer puts before a text, or else the one that it calls BOS."""
        bos_id = self.leading_ids[0] if len(self.leading_ids) == 1 else self._found.bos_id
        if bos_id is None:
            raise UsageError(f"{self.vocabulary.name} has no single BOS token. Leave out --bos.")
        return bos_id

    def eos_id(self, eos_token: str | None) -> int:
        """The id of `eos_token`, or of the tokenizer's own EOS if that is None."""
        special = self.vocabulary.special_tokens
        if eos_token is None:
            eos_id = self._found.eos_id
        else:
            eos_id = (special if eos_token in special else self.reference.get_vocab()).get(eos_token)
        if eos_id is None:
            raise UsageError(
                f"{self.vocabulary.name} has no {'EOS token' if eos_token is None else f'token {eos_token!r}'}. Name "
                f"one of its tokens with --eos-token ({', '.join(list(special)[:8])}), or pass --no-eos."
            )
        return eos_id

    def store_templates(self, templates: dict[str, str]) -> None:
        """Make these the chat templates of the stored tokenizer."""
        files = self._found.files
        config = json.loads(files.get(CONFIG, b"{}"))
        named = [{"name": name, "template": source} for name, source in templates.items()]
        config["chat_template"] = templates["default"] if templates.keys() == {"default"} else named
        files[CONFIG] = json.dumps(config, indent=2, ensure_ascii=False).encode()
        files.pop("chat_template.jinja", None)  # it would win
        self.vocabulary.files = described(files)

    def store(self, output: Output) -> None:
        output.store_tokenizer(self.vocabulary, self._found.files)
