"""What `tokenize` and `sft` do where the command is silent: about BOS, special tokens' text and the saved file.

A new dataset gets what the model expects. A command on a dataset that is there already, to append to it or as a
repetition, gets that dataset's own settings, so that all its rows are made alike.
"""

from dataclasses import dataclass
from typing import Any

from shardmill.base.errors import DataError, UsageError
from shardmill.formats.dataset import Dataset
from shardmill.formats.dataset.manifest import AS_RUN
from shardmill.jobs.frame.earlier_versions import fixed_options
from shardmill.jobs.options import TokenizerOptions
from shardmill.jobs.tokenizer.loading import LoadedTokenizer


class SeveralLeadingTokens(UsageError):
    """The tokenizer puts more than a BOS before a text, so the user must say how rows begin."""


@dataclass(frozen=True)
class TokenizerSettings:
    """Resolves a command's options about the tokenizer, given the dataset whose settings it follows, if any."""

    options: TokenizerOptions
    followed: Dataset | None

    @property
    def stored(self) -> dict[str, Any]:
        """The options of the dataset that is followed. An import has none until something is appended to it."""
        return self.followed.manifest.command | fixed_options(self.followed.manifest) if self.followed else {}

    @property
    def follows_own_rows(self) -> bool:
        """Whether there is a dataset to follow, and shardmill has tokenized some of its rows."""
        return bool(self.followed and self.followed.manifest.engine)

    def load(self) -> LoadedTokenizer:
        """Load the tokenizer as the command or the followed dataset says. Raises if an append cannot use it."""
        name, trusted = self.options.tokenizer, self.options.trust_remote_code
        as_saved = self.options.tokenizer_as_saved
        if as_saved is None:
            as_saved = self.stored.get("tokenizer_as_saved")
        tokenizer = LoadedTokenizer(name, trusted, as_saved)
        if self.followed is None:
            return tokenizer
        is_the_datasets = tokenizer.vocabulary.identity == self.followed.vocabulary.identity
        if as_saved is None and tokenizer.as_saved and not is_the_datasets:
            return LoadedTokenizer(name, trusted, as_saved=False)  # which is how an import knows its tokenizer
        if is_the_datasets and self.follows_own_rows and self.options.append:
            self._refuse_other_steps(tokenizer, self.followed)
        return tokenizer

    def _refuse_other_steps(self, tokenizer: LoadedTokenizer, dataset: Dataset) -> None:
        """Compare the tokenizer's steps with the stored ones. Its identity covers only its ids on a few strings."""
        has_other_files = self.stored.get("tokenizer_files", tokenizer.files_hash) != tokenizer.files_hash
        is_run_alike = self.stored["tokenizer_as_saved"] == tokenizer.as_saved
        if not (has_other_files and is_run_alike and AS_RUN in dataset.vocabulary.files):
            return
        if tokenizer.differs_from(dataset.vocabulary.read_file(dataset.folder, AS_RUN)):
            raise DataError(
                f"{tokenizer.vocabulary.name} normalizes or splits text in another way than the tokenizer that made "
                f"{dataset.folder.url}. Append with that one, of which {dataset.vocabulary.folder} in the dataset is "
                "a copy."
            )

    def bos_id(self, tokenizer: LoadedTokenizer, bare: bool = False) -> int | None:
        """The id that goes before each row. With `bare`, there is none unless the command or the dataset has one."""
        if self.options.bos is not None:
            return tokenizer.bos_id() if self.options.bos else None
        if "bos_id" in self.stored:
            return tokenizer.bos_id() if self.stored["bos_id"] is not None else None
        if bare or not tokenizer.leading_ids:
            return None
        if self.followed and not self.follows_own_rows and _first_id(self.followed) != tokenizer.leading_ids[0]:
            return None  # an import without them
        if len(tokenizer.leading_ids) > 1:
            leading = "".join(tokenizer.reference.convert_ids_to_tokens(tokenizer.leading_ids))
            raise SeveralLeadingTokens(
                f"{tokenizer.vocabulary.name} puts {leading} before each text, and a row has room for one BOS. Pass "
                "--no-bos for none. To have them, also put them into the text with --map, and pass --special-as-tokens."
            )
        return tokenizer.bos_id()

    def special_as_text(self) -> bool:
        if self.options.special_as_text or self.options.special_as_tokens:
            return self.options.special_as_text
        return bool(self.stored.get("special_as_text", True))

    def doubts_special_text(self, tokenizer: LoadedTokenizer) -> bool:
        """Whether special tokens' text stays text by default alone, so that rows full of it must be refused."""
        is_said = self.options.special_as_text or tokenizer.splits_special_tokens
        return self.special_as_text() and not is_said


def _first_id(dataset: Dataset) -> int | None:
    filled = next((name for name, table in dataset.manifest.splits.items() if table.rows), None)
    return None if filled is None else int(dataset.split(filled).column("ids").fetch(0, 1)[0])
