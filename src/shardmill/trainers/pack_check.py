"""Finding out whether a model keeps the sequences of a pack apart.

A model that ignores a batch's boundaries raises no error: its loss is only a little off, often by less than bfloat16's
rounding. So logits are compared, and the model itself sets the scale. A short pack is run three ways: as it is, each
sequence alone, and with no boundaries, which is a full leak. The first must be far nearer to the second than the third
is. The pack has random ids and goes through the real collator, so it is cheap, and the same on every rank.
"""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from shardmill.base.errors import UsageError
from shardmill.loaders import PadCollator
from shardmill.loaders.datasets.collators import Pack
from shardmill.loaders.datasets.fetching import preserving_random_state
from shardmill.loaders.datasets.token_fields import Fields, ids_of, per_token_names, required_per_token

Collate = Callable[[list[Any]], Any]
_SEQUENCES, _LENGTH = 4, 8
_TOLERATED_SHARE = 0.15  # of a full leak
_ROUNDING = 1e-5  # of the logits' size, for a model on which context has no effect
_FEWEST_IDS = 16


def check_packs(model: Any, dataset: Any, collate_fn: Collate | None = None, device: Any = None) -> None:
    """Raise `UsageError` if the model lets sequences that share a row of this dataset's batches see each other.

    Nothing is checked where each sequence has a row of its own. The model's weights and the state of the random
    generators stay as they are. Call it on every rank.
    """
    collate = collate_fn or PadCollator()
    modes = {module: module.training for module in model.modules()}
    with preserving_random_state(), torch.no_grad():
        if not has_shared_rows(dataset, collate):
            return
        try:
            model.eval()
            _compare(_Probe(model, dataset[0], collate, device or next(model.parameters()).device))
        finally:
            for module, mode in modes.items():
                module.training = mode


def has_shared_rows(dataset: Any, collate: Collate) -> bool:
    """Whether a batch of this dataset has several sequences in one row."""
    item = dataset[0] if hasattr(dataset, "__len__") and len(dataset) else None
    if not (isinstance(item, Mapping) and "input_ids" in item):
        return False
    if "position_ids" in item:
        return True
    batch = collate([dict(item), dict(item)])
    return isinstance(batch, Mapping) and len(batch.get("input_ids", ())) == 1


class _Probe:
    """Runs a model on sequences of our choice, with the other fields of a real item of the dataset."""

    def __init__(self, model: Any, item: Fields, collate: Collate, device: Any) -> None:
        self.model, self._item, self._collate, self._device = model, item, collate, device
        id_limit = max(int(ids_of(item).max()) + 1, _FEWEST_IDS)
        self.ids = torch.randint(id_limit, (_SEQUENCES, _LENGTH), generator=torch.Generator().manual_seed(0))

    def logits(self, sequences: torch.Tensor) -> torch.Tensor:
        """The logits of each token. Packs are given twice, since some kernels treat a batch of one row differently."""
        if "position_ids" in self._item:
            items: list[Any] = [self._pack(sequences), self._pack(sequences)]
        else:
            items = list(map(self._example, sequences))
        batch = self._collate(items).items()
        output = self.model(**{name: each.to(self._device) if hasattr(each, "to") else each for name, each in batch})
        for logits in _candidates_for_logits(output):
            if isinstance(logits, torch.Tensor) and logits.ndim == 3:
                return logits[0, : sequences.numel()].float()
        raise UsageError(
            f"{type(self.model).__name__} gives no logits for each token, so it cannot be shown to keep packed "
            "sequences apart. If you know that it does, give the trainer check_packs=False."
        )

    def _example(self, ids: torch.Tensor) -> dict[str, Any]:
        first = torch.zeros_like(ids)
        fields = {name: required_per_token(self._item, name)[first] for name in per_token_names([self._item])}
        others = {name: value for name, value in self._item.items() if name != "attention_mask"}
        return others | fields | {"input_ids": ids, "labels": ids}

    def _pack(self, sequences: torch.Tensor) -> Pack:
        ids, lengths = sequences.flatten(), np.full(len(sequences), sequences.shape[1])
        pack = Pack(self._example(ids))
        pack.update(Pack.of(ids.numpy(), ids.numpy(), lengths, pad_id=0))
        return pack


def _candidates_for_logits(output: Any) -> tuple[Any, ...]:
    if isinstance(output, Mapping):
        return (output.get("logits"),)
    return output if isinstance(output, tuple) else (output,)


def _compare(probe: _Probe) -> None:
    packed = probe.logits(probe.ids)
    apart = torch.cat([probe.logits(sequence[None]) for sequence in probe.ids])
    joined = probe.logits(probe.ids.view(1, -1))
    error, full_leak = (float((logits - apart).abs().nanmean()) for logits in (packed, joined))
    if error > max(_TOLERATED_SHARE * full_leak, _ROUNDING * float(apart.nan_to_num(neginf=0).abs().mean())):
        raise UsageError(
            f"{type(probe.model).__name__} does not keep packed sequences apart: in a pack, their logits are "
            f"{error:.2g} away from those that they have alone, and {full_leak:.2g} with no boundaries at all. Train "
            "on unpacked examples, in padded batches. A hybrid model may only need PadCollator(flat=True), and a "
            "collator of your own must give the keys that PadCollator gives. To let sequences see each other, give "
            "the trainer check_packs=False."
        )
