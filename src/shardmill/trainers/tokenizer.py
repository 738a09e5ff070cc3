"""The tokenizer that a trainer saves with its checkpoints. At inference it must render prompts as the data has them."""

from typing import Any

import transformers

from shardmill.base.errors import UsageError
from shardmill.loaders.datasets.composite import tokenizations_of
from shardmill.loaders.datasets.tokenization import (
    Tokenization,
    distinct_tokenizations,
    templates_by_name,
    the_tokenization,
)


def tokenizer_to_save(dataset: Any, processing_class: Any) -> Any:
    """The caller's tokenizer, which must agree with the dataset's, or else the dataset's own, or else None."""
    if not (stored := distinct_tokenizations(tokenizations_of(dataset))):
        return processing_class
    if processing_class is None:
        return the_tokenization(stored).load(trust_remote_code=False)
    given = getattr(processing_class, "tokenizer", processing_class)  # a processor has one inside
    if isinstance(given, transformers.PreTrainedTokenizerBase):
        differences = [_difference(given, processing_class.chat_template, each) for each in stored]
        if all(differences):
            raise UsageError(
                f"processing_class {differences[0]}, so the checkpoints would not fit the data of "
                f"{stored[0].folder.url}. Leave it out, or start from dataset.tokenizer(). To save another one on "
                "purpose, set trainer.processing_class once the trainer is made."
            )
    return processing_class


def _difference(tokenizer: Any, chat_template: Any, stored: Tokenization) -> str | None:
    """In words, how a tokenizer differs from the one that built a dataset, or None if it does not."""
    vocabulary = stored.vocabulary
    special_ids = tokenizer.convert_tokens_to_ids(list(vocabulary.special_tokens))
    if len(tokenizer) < vocabulary.size or special_ids != list(vocabulary.special_tokens.values()):
        return f"has another vocabulary than {vocabulary.name}"
    if stored.has_chats and not stored.chat_templates().items() <= templates_by_name(chat_template).items():
        return "has another chat template than the one that rendered the examples, or lacks its arguments"
    return None
