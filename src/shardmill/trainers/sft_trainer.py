"""TRL's SFTTrainer, with its loss, metrics and adapters, on data that is prepared already."""

from typing import Any

import datasets
import trl

from shardmill.base.errors import require
from shardmill.trainers.trainer import Trainer

_DONE_BY_SHARDMILL = {
    "packing": "Give it Packed(examples, capacity).",
    "padding_free": "Give it data_collator=PadCollator(flat=True).",
    "assistant_only_loss": "`shardmill sft` has made the labels, and only answers are trained.",
    "chat_template_path": "The chats are rendered already. Give the template to `shardmill sft --chat-template`.",
}


class SFTTrainer(Trainer, trl.SFTTrainer):  # type: ignore[misc]
    """`trl.SFTTrainer` for shardmill's token datasets, with the same arguments. It resumes as `Trainer` does."""

    def __init__(self, model: Any, args: Any = None, *others: Any, **named: Any) -> None:
        for option, advice in _DONE_BY_SHARDMILL.items():
            require(not getattr(args, option, False), f"Leave out {option}. {advice}")
        super().__init__(model, args, *others, **named)

    def _placeholder_for(self, dataset: Any) -> Any:
        """A `datasets.Dataset` of one row, since TRL accepts no other class and looks at the first row."""
        return datasets.Dataset.from_dict({"input_ids": [[0]], "labels": [[0]]})

    def _prepare_dataset(self, dataset: Any, *_: Any, **__: Any) -> Any:
        return dataset
