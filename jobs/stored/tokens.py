"""Reading documents, fine-tuning examples and pairs in a job: as ids, as text, or as normalized words.

The text comes from the dataset's own vocabulary, with no tokenizer run. A row can be far larger than a batch.
`text_pieces`, `hash_text` and `words` read it in bounded memory, and the others hold all of it.
"""

import codecs
import unicodedata
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any, Literal

import numpy as np

from shardmill.base.arrays import Array, offsets_of, ranges
from shardmill.base.errors import DataError, UsageError
from shardmill.base.heartbeat import heartbeat
from shardmill.formats.rows.pairs import PARTS, read_part_lengths
from shardmill.formats.rows.tokens import check_ids
from shardmill.jobs.frame.earlier_versions import fixed_options
from shardmill.jobs.stored.rows import RowReader, Rows
from shardmill.jobs.text.detokenizing import Detokenizer, Markers
from shardmill.jobs.text.normalizing import NormalizedTokens
from shardmill.jobs.text.token_text import TokenText
from shardmill.jobs.text.words import Words

METHOD = f"2, Unicode {unicodedata.unidata_version}"  # hashes of words can be compared only under the same
LONGEST_NGRAM = 64  # words. The chunks of a long row overlap by so many
_MOST_OVERLAP_BYTES = 1 << 16
# An example has two parts, by its loss mask. A pair has three, and a model reads each side after the prompt.
RowPart = Literal["all", "trained", "untrained", "prompt", "chosen", "rejected", "prompt chosen", "prompt rejected"]
PAIR_SEQUENCES: tuple[RowPart, ...] = ("prompt chosen", "prompt rejected")


@dataclass(frozen=True)
class Chunk:
    """The words of some whole rows, or of a part of one long row. Such parts overlap by `LONGEST_NGRAM` words."""

    words: Words
    ids: Array
    id_offsets: Array


@dataclass
class TokenRows(Rows):
    """A batch of documents, of fine-tuning examples or of pairs."""

    reader: "TokenReader"

    @property
    def ids(self) -> list[Array]:
        """Each row's ids, with its BOS and EOS."""
        return np.split(self._fetch(*self._bounds), self.offsets[1:-1] - self.offsets[0])

    @property
    def text(self) -> list[str]:
        """Each row's text as it was given to the tokenizer, without BOS and EOS. Raises if the ids do not hold it.

        A character of which the ids hold only some bytes, as at the end of a truncated example, is left out. Of a
        pair, this is `text_of` its three parts, with blank lines between them.
        """
        if self._is_paired:
            return ["\n\n".join(filter(None, parts)) for parts in zip(*map(self.text_of, PARTS), strict=True)]
        return decode_rows(*self.utf8())

    def text_of(self, part: RowPart) -> list[str]:
        """Each row's whole text, or the turns of one of its parts without the template's special tokens."""
        if part == "all":
            return self.text
        data, id_offsets = self.decode(*self._bounds)
        is_text = ~np.isin(self._fetch(*self._bounds, part), [self._blank, *self.reader.token_text.special_ids])
        texts = []
        for low, high in pairwise((self.offsets - self.offsets[0]).tolist()):
            starts_and_stops = low + np.flatnonzero(np.diff(is_text[low:high], prepend=False, append=False))
            turns = decode_rows(data, id_offsets[starts_and_stops])[::2]
            texts.append("\n\n".join(filter(None, map(str.strip, turns))))
        return texts

    @cached_property
    def pair_texts(self) -> list[list[str]]:
        """The pairs' prompts without BOS, their chosen sides and their rejected sides, with all special tokens.

        A side is decoded after its prompt, as it was encoded, which decides whether a leading space is its own.
        """
        parts = np.split(self._fetch(*self._bounds), self._part_offsets[1:-1] - self.offsets[0])
        in_sequences = [parts[first + step] for first in range(0, len(parts), 3) for step in (0, 1, 0, 2)]
        offsets, detokenizer = offsets_of(list(map(len, in_sequences))), self.reader.detokenizer
        bos = Markers(Markers.of(self.reader.dataset.manifest).opening)
        data, id_offsets = detokenizer.strings.take(
            detokenizer.indices_of(np.concatenate(in_sequences), offsets[::2], bos)
        )
        cuts = id_offsets[offsets]
        for _ in range(3):  # a side's first token may hold the last bytes of a character
            cuts[1::2] -= ((data.take(cuts[1::2], mode="clip") >> 6) == 0b10) & (cuts[1::2] > cuts[:-1:2])
        texts = decode_rows(data, cuts)
        return [texts[0::4], texts[1::4], texts[3::4]]

    def utf8(self, with_markers: bool = False) -> tuple[Array, Array]:
        """The bytes of all the texts, and the rows' offsets in them. They can hold parts of characters."""
        joined, offsets = bytearray(), np.zeros(len(self) + 1, np.int64)
        for low, high in ranges(*self._bounds, self.reader.batch_values):
            data, id_offsets = self.decode(low, high, with_markers)
            joined += data.data
            offsets += id_offsets[(self.offsets - low).clip(0, high - low)]
        return np.frombuffer(joined, np.uint8), offsets

    def text_pieces(self, with_markers: bool = False) -> Iterator[str]:
        """The text of a batch of one row, in pieces of bounded size."""
        chunks = ranges(*self._bounds, self.reader.batch_values)
        return codecs.iterdecode(
            (self.decode(*chunk, with_markers)[0].tobytes() for chunk in chunks), "utf-8", "ignore"
        )

    def decode(self, low: int, high: int, with_markers: bool = False) -> tuple[Array, Array]:
        """The bytes of text that a range of this batch's ids stands for, and each id's offset in them.

        The range is counted as `offsets` are. BOS and EOS give no bytes, unless `with_markers`.
        """
        detokenizer, (first, last) = self.reader.detokenizer, self._bounds
        start, stop = max(low - 1, first), min(high + 1, last)  # an id's neighbours tell whether it has a dummy prefix
        markers = Markers() if with_markers else Markers.of(self.reader.dataset.manifest)
        indices = detokenizer.indices_of(self._fetch(start, stop), self.offsets - start, markers)
        return detokenizer.strings.take(indices[low - start : high - start])

    def hash_text(self, new_hasher: Callable[[], Any], part: RowPart = "all") -> list[Any]:
        """For each row, a hasher that has been fed its text, or whatever the tokenizer has left of that.

        Such hashes are stored, so the bytes must stay as they are. They can differ from `text` in a space or a marker.
        """
        hashers = [new_hasher() for _ in range(len(self))]
        for row, data in self._bytes_to_hash(part):
            hashers[row].update(data)
        return hashers

    def words(self, strict: bool, part: RowPart = "all") -> Iterator[Chunk]:
        """The rows' normalized words. Only a batch of one long row has several chunks."""
        low, high = self._bounds
        if high - low > self.reader.batch_values:
            yield from self._chunks_of_a_long_row(strict, part)
        else:
            ids, offsets = self._fetch(low, high, part), self.offsets - low
            text, part_offsets = self.reader.normalized.decode(ids, self._part_offsets - low)  # a space before each
            row_offsets = np.ascontiguousarray(part_offsets[:: len(PARTS) if self._is_paired else 1])
            yield Chunk(Words.in_text(text, row_offsets, strict), ids, offsets)

    def count_unknown_tokens(self) -> Array:
        """How often each row has the token that stands for text which the vocabulary lacks."""
        if (unknown_id := self.reader.token_text.unknown_id) is None:
            return np.zeros(len(self), np.int64)
        chunks = ranges(*self._bounds, self.reader.batch_values)
        places = [low + np.flatnonzero(self._fetch(low, high) == unknown_id) for low, high in chunks]
        return np.diff(np.concatenate([np.empty(0, np.int64), *places]).searchsorted(self.offsets))

    @property
    def _bounds(self) -> tuple[int, int]:
        return int(self.offsets[0]), int(self.offsets[-1])

    @property
    def _is_paired(self) -> bool:
        return self.reader.dataset.manifest.traits.is_paired

    @cached_property
    def _part_offsets(self) -> Array:
        """As `offsets`, but with a pair's three parts as if they were three rows."""
        if not self._is_paired:
            return self.offsets
        lengths = read_part_lengths(self.reader.split, self.start, self.offsets)
        return np.asarray(self.offsets[0] + offsets_of(lengths.ravel()))

    def _bytes_to_hash(self, part: RowPart) -> Iterator[tuple[int, memoryview]]:
        """The rows' bytes in pieces, each with its row's place. BOS, EOS and an added leading space are left out."""
        tokens = self.reader.token_text
        for low, high in ranges(*self._bounds, self.reader.batch_values):
            ids = self._fetch(low, high, part).astype(np.int32)
            self._blank_bos_and_eos(ids, (self._part_offsets if part == "chosen" else self.offsets) - low)
            data, id_offsets = tokens.strings.take(ids)
            text, text_offsets = data.data, id_offsets[(self.offsets - low).clip(0, len(ids))].tolist()
            may_have_added_space = tokens.adds_a_space and low == self.offsets[0]
            for row, (first, last) in enumerate(pairwise(text_offsets)):
                has_added_space = may_have_added_space and first < last and text[first] == ord(" ")
                yield row, text[first + has_added_space : last]

    def _chunks_of_a_long_row(self, strict: bool, part: RowPart) -> Iterator[Chunk]:
        (low, high), tokens, carried = self._bounds, self.reader.normalized, b" "
        while low < high:
            ids = self._fetch(low, min(low + self.reader.batch_values, high), part)
            if low + len(ids) < high:
                ids = ids[: tokens.whole_characters(ids)]
            low += len(ids)
            id_offsets = np.array([0, len(ids)])
            borders = self._part_offsets[1:-1] - (low - len(ids))
            borders = borders[(borders >= 0) & (borders < len(ids))]
            after_a_space, _ = tokens.decode(ids, np.concatenate([[0], borders, [len(ids)]]))
            text = carried + after_a_space.tobytes()[1:]
            finished, _, unfinished = text.rpartition(b" ")
            if low == high or len(unfinished) > _MOST_OVERLAP_BYTES:
                finished, unfinished = text, b""
            words = Words.in_text(np.frombuffer(finished, np.uint8), np.array([0, len(finished)]), strict)
            carried = b" ".join([_overlap_of(words), unfinished])
            yield Chunk(words, ids, id_offsets)

    def _blank_bos_and_eos(self, ids: Array, row_offsets: Array) -> None:
        options = self.reader.dataset.manifest.options
        for marker, places in ((options.get("bos_id"), row_offsets[:-1]), (options.get("eos_id"), row_offsets[1:] - 1)):
            places = places[(places >= 0) & (places < len(ids))]
            ids[places[ids[places] == marker]] = self._blank

    def _fetch(self, low: int, high: int, part: RowPart = "all") -> Array:
        """A range of the split's ids, with a blank in place of each that lies outside `part`."""
        heartbeat.beat()
        ids = check_ids(self.reader.content.values.fetch(low, high), self._blank, self.reader.dataset.folder.url)
        if part == "all":
            return ids
        if self._is_paired != (part in PARTS + PAIR_SEQUENCES):
            raise UsageError(f"The {self.reader.dataset.manifest.traits.rows_name} have no part {part!r}.")
        if self._is_paired:
            lengths = np.diff(self._part_offsets.clip(low, high))
            is_wanted = np.repeat(np.tile([name in part.split() for name in PARTS], len(self)), lengths)
        else:
            is_wanted = (self.reader.split.column("mask").fetch(low, high) > 0) == (part == "trained")
        return np.where(is_wanted, ids, np.uint32(self._blank))

    @property
    def _blank(self) -> int:
        """The id after the vocabulary's last, which has no text."""
        return self.reader.dataset.vocabulary.id_limit


class TokenReader(RowReader[TokenRows]):
    """Reads a split or a selection of a dataset that has token ids."""

    rows_type = TokenRows

    def require_text(self) -> None:
        """Raise unless the ids hold the text that they were made from."""
        dataset = self.dataset
        dataset.need_boundaries("reading its text")
        if loss := self.token_text.fidelity.loss:
            advice = "Use the original files, or a dataset made with a byte-level tokenizer."
            if dataset.vocabulary.name is None:
                advice = "Import it again, with the --tokenizer that made the ids."
            raise DataError(f"The text of {dataset.folder.url} cannot be had from its ids: {loss}. {advice}")

    def remark_on_text(self) -> str | None:
        """A sentence on how the text can differ from what was tokenized, or None if it is the same to the byte."""
        self.require_text()
        manifest, fidelity = self.dataset.manifest, self.token_text.fidelity
        options, has_prompts, changes = fixed_options(manifest), manifest.traits.has_prompts, list(fidelity.changes)
        if has_prompts and options.get("encode_apart") and fidelity.dummy_prefix != "never":
            changes.append("a space may stand between a prompt and its completion")
        if not has_prompts and "eos_id" not in options:
            changes.append("a special token at either end is taken for BOS or EOS, and left out")
        elif not has_prompts and options.get("bos_id") is not None and not options["special_as_text"]:
            changes.append("a BOS with which it began is left out")
        if not changes:
            return None
        return f"A text comes back from its ids as it was given, except that {'; '.join(changes)}."

    @cached_property
    def detokenizer(self) -> Detokenizer:
        self.require_text()
        return Detokenizer.of(self.token_text)

    @cached_property
    def token_text(self) -> TokenText:
        return TokenText.of(self.dataset)

    @cached_property
    def normalized(self) -> NormalizedTokens:
        return NormalizedTokens.of(self.token_text)


def decode_rows(data: Array, offsets: Array) -> list[str]:
    """Cut UTF-8 at these offsets, and decode each part. Bytes that make no whole character are left out."""
    view = data.data
    return [str(view[low:high], "utf-8", "ignore") for low, high in pairwise(offsets.tolist())]


def _overlap_of(words: Words) -> bytes:
    """The end of a chunk's text, from a space on, with which the next chunk begins."""
    text, starts = words.text.tobytes(), words.starts
    first = int(starts[-LONGEST_NGRAM - 1]) if len(starts) > LONGEST_NGRAM else 0
    earliest = max(len(text) - _MOST_OVERLAP_BYTES, 0)
    return b" " + text[max(text.rfind(b" ", earliest, first + 1), earliest) :]
