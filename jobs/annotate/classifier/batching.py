"""Tokenizing texts for a transformers model, and batching them by length.

The usual way sorts some texts by length and pads each batch to its longest. A text's score then depends on its
neighbours, since kernels round differently for each shape, and in half precision that shows in the second digit. So
here a text's length alone decides the shape of its batch: it is padded to one of a few widths, and each width has a
fixed number of rows, which the last batch fills with copies.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

from shardmill.base.arrays import Array

Side = Literal["right", "left"]
_SPARE_TOKENS = 128  # the last tokens of a text's excerpt may not be those of the whole text
_CHARACTERS_PER_TOKEN = 6


class Encoded(NamedTuple):
    """One text as a model's inputs, each a list with a value for each token."""

    inputs: dict[str, list[int]]
    is_truncated: bool

    @property
    def ids(self) -> list[int]:
        return self.inputs["input_ids"]


def encode(tokenizer: Any, texts: list[str], max_length: int) -> list[Encoded]:
    """What the tokenizer gives with `truncation=True`, without its work on the far end of a long text."""
    keeps_the_end, encoded = tokenizer.truncation_side == "left", dict[int, Encoded]()
    characters = _CHARACTERS_PER_TOKEN * (max_length + _SPARE_TOKENS)
    while waiting := [number for number in range(len(texts)) if number not in encoded]:
        excerpts = [texts[number][-characters:] if keeps_the_end else texts[number][:characters] for number in waiting]
        columns = tokenizer(excerpts, return_special_tokens_mask=True, verbose=False)
        for place, number in enumerate(waiting):
            inputs = {name: column[place] for name, column in columns.items()}
            if len(texts[number]) <= characters or len(inputs["input_ids"]) > max_length + _SPARE_TOKENS:
                encoded[number] = _truncated(inputs, max_length, keeps_the_end)
        characters *= 4
    return [encoded[number] for number in range(len(texts))]


def _truncated(inputs: dict[str, list[int]], max_length: int, keeps_the_end: bool) -> Encoded:
    """Drop the text's own tokens beyond the length, and keep those that the tokenizer has put around them."""
    is_added = inputs.pop("special_tokens_mask")
    if (excess := len(is_added) - max_length) <= 0:
        return Encoded(inputs, False)
    start = is_added.index(0) if keeps_the_end else len(is_added) - is_added[::-1].index(0) - excess
    return Encoded({name: values[:start] + values[start + excess :] for name, values in inputs.items()}, True)


class Padding(NamedTuple):
    """How a model's inputs can be made longer without changing its outputs."""

    side: Side
    token: int


def as_arrays(rows: list[Encoded], width: int, padding: Padding | None) -> dict[str, Array]:
    """A batch's inputs. Without `padding`, each row must have that width."""
    side, token = padding or ("right", 0)
    arrays = {name: np.full((len(rows), width), token * (name == "input_ids"), np.int64) for name in rows[0].inputs}
    for number, row in enumerate(rows):
        start = width - len(row.ids) if side == "left" else 0
        for name, values in row.inputs.items():
            arrays[name][number, start : start + len(values)] = values
    return arrays


class Batch(NamedTuple):
    numbers: list[int]  # of the texts in its first rows. The other rows are copies
    arrays: dict[str, Array]


@dataclass(frozen=True, kw_only=True)
class Batcher:
    """Groups texts into batches whose shape depends on nothing but each text's own length."""

    batch_tokens: int
    least_step: int  # between two widths
    max_length: int
    padding: Padding | None  # without it, each text is a batch of its own
    eos_id: int | None

    def batches(self, rows: Iterable[Encoded]) -> Iterator[Batch]:
        """Each batch as soon as it is full. A text without tokens is in none."""
        waiting: dict[tuple[int, bool, int], dict[int, Encoded]] = {}
        for number, row in enumerate(rows):
            if length := len(row.ids):
                width = self._width_for(length)
                # Attention takes another kernel where no row is padded, and BART wants as many EOS in every row.
                key = width, length == width, row.ids.count(self.eos_id) if self.eos_id is not None else 0
                waiting.setdefault(key, {})[number] = row
                if len(waiting[key]) == self._rows_at(width):
                    yield self._batch(waiting.pop(key), width)
        for (width, _, _), rest in waiting.items():
            yield self._batch(rest, width)

    def _width_for(self, length: int) -> int:
        """The next of four widths in each doubling. A text that is a batch of its own needs no padding."""
        step = max(1 << length.bit_length() >> 3, self.least_step)
        width = min((length // step + 1) * step, self.max_length)
        return width if self._rows_at(length) > 1 else length

    def _rows_at(self, width: int) -> int:
        return max(self.batch_tokens // width, 1) if self.padding else 1

    def _batch(self, by_number: dict[int, Encoded], width: int) -> Batch:
        rows = list(by_number.values())
        rows += rows[:1] * (self._rows_at(width) - len(rows))
        return Batch(list(by_number), as_arrays(rows, width, self.padding))
