"""A data loader for torchtitan 0.4, and the overrides that put it into any of its configurations."""

from collections.abc import Iterator
from dataclasses import dataclass, fields
from typing import Any

import grain.python as grain
from torchtitan.components.data import DatasetBuildContext, TextCollator, TextSequence
from torchtitan.components.data.loader import BaseDataLoader
from torchtitan.config import override

from shardmill.base.errors import require
from shardmill.trainers.shifted import DataSettings, ShiftedMicroBatches


class TorchTitanLoader(BaseDataLoader):  # type: ignore[misc]
    """shardmill's tokens or examples as torchtitan's micro-batches. Its state resumes on any number of ranks.

        config.dataloader = TorchTitanLoader.Config(path="s3://sets/web", split="clean")

    `loader` is the `ResumableLoader` within, whose steps are micro-batches.
    """

    @dataclass(kw_only=True, slots=True)
    class Config(BaseDataLoader.Config, DataSettings):  # type: ignore[misc]
        pass

    def __init__(
        self,
        config: Config,
        *,
        dp_world_size: int,
        dp_rank: int,
        tokenizer: Any,
        max_context_length: int,
        num_tokens_per_microbatch: int,
        **_: Any,
    ) -> None:
        sizes = max_context_length, num_tokens_per_microbatch
        self._micro_batches = ShiftedMicroBatches(config, *sizes, dp_rank, dp_world_size)
        self.loader, self.max_num_documents = self._micro_batches.loader, config.max_num_documents
        self._require_the_same_vocabulary(tokenizer)
        context = DatasetBuildContext(
            tokenizer=tokenizer,
            max_context_length=max_context_length,
            num_tokens_per_microbatch=num_tokens_per_microbatch,
            read_options=grain.ReadOptions(),
            num_mtp_layers=config.num_mtp_layers,
        )
        self._collate = TextCollator.Config().build(context=context)

    def __iter__(self) -> Iterator[Any]:
        for sequences in self._micro_batches:
            documents = sum(int((each.positions == 0).sum()) for each in sequences)
            require(
                documents <= (self.max_num_documents or documents),
                f"A micro-batch has {documents:,} documents, and max_num_documents is {self.max_num_documents}. Raise "
                "it, and resume from the last checkpoint.",
            )
            yield self._collate(
                [
                    TextSequence(input_ids=ids, labels=labels, positions=positions)
                    for ids, labels, positions in sequences
                ]
            )

    def state_dict(self) -> dict[str, Any]:
        return self.loader.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.loader.load_state_dict(state_dict)

    def _require_the_same_vocabulary(self, tokenizer: Any) -> None:
        """torchtitan's tokenizer encodes nothing here, but it tells which ids the model is meant for."""
        vocabulary = self._micro_batches.schedule.vocabulary
        if vocabulary and hasattr(tokenizer, "token_to_id"):
            require(
                all(tokenizer.token_to_id(token) == id_ for token, id_ in vocabulary.special_tokens.items()),
                f"The data was tokenized with {vocabulary.name}, and hf_assets_path has another vocabulary. Give it "
                "that tokenizer's folder, which `shardmill info` names.",
            )


def _replacing(old: Any, settings: dict[str, Any]) -> TorchTitanLoader.Config:
    """Only what the model asks of any loader carries over."""
    of_the_model = {field.name: getattr(old, field.name) for field in fields(BaseDataLoader.Config)}
    return TorchTitanLoader.Config(**of_the_model | settings)


@override(target=BaseDataLoader.Config, fqns=["dataloader"], description="Train on shardmill's data")  # type: ignore[untyped-decorator]
def data(old: Any, **settings: Any) -> TorchTitanLoader.Config:
    return _replacing(old, settings)


@override(target=BaseDataLoader.Config, fqns=["validator.dataloader"], description="Validate on shardmill's data")  # type: ignore[untyped-decorator]
def validation_data(old: Any, **settings: Any) -> TorchTitanLoader.Config:
    return _replacing(old, {"split": "val"} | settings)
