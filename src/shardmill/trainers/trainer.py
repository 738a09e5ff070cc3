"""The Trainer on a `ResumableLoader`, whose global batch is all that one optimizer step sees."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
import transformers

from shardmill.formats.errors import DataError, require
from shardmill.loaders import PadCollator, ResumableLoader, Schedule
from shardmill.loaders.base import parts_of

_STATE = "shardmill"  # in trainer_state.json, among the states of callbacks


@dataclass
class _Collator:
    pad: PadCollator

    def __call__(self, items: list[Any]) -> Any:
        require(not isinstance(items[0], tuple), "The Trainer shifts the labels itself: use TokenWindows or Packed.")
        return self.pad([item if isinstance(item, Mapping) else {"input_ids": item} for item in items])


@dataclass
class _InMicroBatches:
    collate: Callable[[list[Any]], Any]
    size: int

    def __call__(self, items: list[Any]) -> list[Any]:
        return [self.collate(items[start : start + self.size]) for start in range(0, len(items), self.size)]


@dataclass
class _MicroBatches:
    """What the Trainer takes for its DataLoader. It asks for all of a step's at once, so none is left at a save."""

    loader: ResumableLoader
    each_step: int

    @property
    def dataset(self) -> Any:
        return self.loader.dataset

    def __len__(self) -> int:
        return len(self.loader) * self.each_step

    def __iter__(self) -> Iterator[Any]:
        return (micro_batch for step in self.loader for micro_batch in step)


class Trainer(transformers.Trainer):  # type: ignore[misc]
    """`transformers.Trainer` for any of our token datasets. It takes the same arguments.

    Checkpoints hold the loader's state, so a run resumes without replaying, on any number of ranks. `loader` is the
    `ResumableLoader` of the latest `train`, and `loader_options` go to it.
    """

    loader: ResumableLoader

    def __init__(
        self,
        model: Any = None,
        args: Any = None,
        data_collator: Any = None,
        train_dataset: Any = None,
        *others: Any,
        loader_options: Mapping[str, Any] | None = None,
        **named: Any,
    ) -> None:
        require(
            hasattr(transformers.Trainer, "get_resumed_dataloader"),
            f"transformers {transformers.__version__} lets no loader resume by itself. Upgrade it.",
        )
        vocabulary = getattr(parts_of(train_dataset)[0], "vocabulary", None)
        data_collator = data_collator or _Collator(PadCollator(vocabulary.pad_id if vocabulary else None))
        super().__init__(model, args, data_collator, self._stand_in_for(train_dataset), *others, **named)
        self.train_dataset, self._loader_options, self._steps_to_skip = train_dataset, dict(loader_options or {}), 0
        # Either would let the sequences of a pack see each other: by losing `position_ids`, or by a cache.
        self.args.remove_unused_columns = self.args.use_cache = False
        if config := getattr(self.model, "config", None):
            config.use_cache = config.get_text_config().use_cache = False
        if isinstance(train_dataset, Schedule):
            self._go_through_once()
        is_data_parallel = self.get_total_train_batch_size(self.args) == self._samples_of_a_rank * self.args.world_size
        require(
            is_data_parallel and self.args.n_gpu <= 1,
            "This trainer takes one process for each GPU, each with its own data.",
        )

    def train(self, *arguments: Any, skip_steps: int = 0, **named: Any) -> Any:
        """`skip_steps` passes over so many batches first, as after a spike of the loss."""
        self._steps_to_skip = skip_steps
        return super().train(*arguments, **named)

    def get_train_dataloader(self) -> _MicroBatches:
        args = self.args
        options = {
            "seed": args.seed if args.data_seed is None else args.data_seed,
            "num_workers": args.dataloader_num_workers,
            "pin_memory": args.dataloader_pin_memory and torch.cuda.is_available(),
            "persistent_workers": args.dataloader_persistent_workers,
            "prefetch_factor": args.dataloader_prefetch_factor,
        }
        self.loader = ResumableLoader(
            self.train_dataset,
            self._samples_of_a_rank * args.world_size,
            rank=args.process_index,
            world_size=args.world_size,
            collate_fn=_InMicroBatches(self.data_collator, self._train_batch_size),
            **options | self._loader_options,
        )
        return _MicroBatches(self.loader, args.gradient_accumulation_steps)

    def get_resumed_dataloader(self, dataloader: _MicroBatches, num_batches: int) -> _MicroBatches:
        return dataloader  # its state has been loaded

    def _init_training_state(self, *arguments: Any, **named: Any) -> Any:
        progress = super()._init_training_state(*arguments, **named)
        if self.state.global_step and not self.args.ignore_data_skip:
            if _STATE not in self.state.stateful_callbacks:
                raise DataError(
                    "The checkpoint is from another trainer, so it does not say which samples were seen. Pass "
                    "ignore_data_skip=True to begin the data again."
                )
            self.loader.load_state_dict(self.state.stateful_callbacks[_STATE])
        self.loader.skip(self._steps_to_skip)
        return progress

    def _save_checkpoint(self, *arguments: Any, **named: Any) -> None:
        self.state.stateful_callbacks[_STATE] = self.loader.state_dict()
        super()._save_checkpoint(*arguments, **named)

    @property
    def _samples_of_a_rank(self) -> int:
        return int(self._train_batch_size * self.args.gradient_accumulation_steps)

    def _stand_in_for(self, dataset: Any) -> Any:
        return dataset

    def _go_through_once(self) -> None:
        steps = len(self.train_dataset) // (self._samples_of_a_rank * self.args.world_size)
        require(self.args.max_steps <= steps, f"max_steps is {self.args.max_steps:,}, and the schedule has {steps:,}.")
        self.args.num_train_epochs = min(self.args.num_train_epochs, 1)
