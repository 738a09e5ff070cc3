"""Folded text: what is left when case, spacing and punctuation are ignored. It is UTF-8, with spaces between words.

Each character folds by itself. A whole token can therefore be folded once, and text is then a look-up for each id.
Only tokens that hold part of a character have to be decoded, together with their neighbours.
"""

import json
import re
import sys
import unicodedata
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, pairwise
from typing import Any

import numpy as np

from shardmill.formats.arrays import Array, Lazy, edges_of, pack_bytes
from shardmill.formats.dataset import Dataset
from shardmill.formats.errors import DataError
from shardmill.formats.manifest import AS_RUN

# Thai, Lao, Tibetan, Myanmar, Khmer, kana and Han are written without spaces, so each character counts as a word.
UNSPACED = re.compile(
    "[\u0e00-\u109f\u1780-\u17ff\u3005-\u3007\u3040-\u30ff\u3400-\u9fff\uf900-\ufaff\uff66-\uff9f\U00020000-\U0003ffff]"
)
_APOSTROPHES = "'\u2019\u02bc"
_ZERO_WIDTH_SPACE = "\u200b"
_BETWEEN_RUNS = "\0"
_BYTE_TOKEN = re.compile("<0x([0-9A-F]{2})>")


class _Folded(dict[int, str | None]):
    def __missing__(self, code: int) -> str | None:
        plain = unicodedata.normalize("NFKD", unicodedata.normalize("NFKD", chr(code)).casefold())
        # None, not "", keeps `str.translate` on its fast path.
        return self.setdefault(code, "".join(map(_fold_character, plain)) or None)


def _fold_character(character: str) -> str:
    category = unicodedata.category(character)
    is_invisible = category == "Cf" or "\ufe00" <= character <= "\ufe0f"
    if character in _APOSTROPHES or (is_invisible and character != _ZERO_WIDTH_SPACE):
        return ""
    if category[0] not in "LNM":
        return " "
    return f" {character} " if UNSPACED.match(character) else character


_FOLDED = _Folded()


def fold(text: str) -> bytes:
    return text.translate(_FOLDED).encode()


class _Characters:
    """Folds long texts, several times faster than `fold` outside ASCII. It learns each character as it meets it."""

    def __init__(self) -> None:
        self._numbers = np.zeros(sys.maxunicode + 1, np.int32)  # among the folded ones, or 0
        self._numbers[ord(_BETWEEN_RUNS)] = 1
        self._folded = [b"", b""]
        self._strings = self._packed()

    def fold(self, codes: Array) -> tuple[Array, Array]:
        """The folded text, and each character's edges in it."""
        numbers = self._numbers.take(codes)
        if not numbers.all():
            new = np.unique(codes[numbers == 0])
            self._numbers[new] = np.arange(len(new)) + len(self._folded)
            self._folded += [fold(chr(code)) for code in new.tolist()]
            numbers = self._numbers.take(codes)
            self._strings = self._packed()
        return _take(self._strings, numbers)

    def _packed(self) -> Any:
        data, lengths = pack_bytes(self._folded)
        return _strings_of(data, edges_of(lengths))


@dataclass
class Spelling(Lazy):
    """The text of each id, and of one more, `blank`, which is a space."""

    data: Array
    edges: Array
    is_partial: Array  # whether it holds part of a character, and so could not be folded yet
    is_lossless: bool  # whether any text comes back from its ids. BERT drops accents, and T5 most scripts

    @classmethod
    def of(cls, dataset: Dataset) -> "Spelling":
        vocabulary = dataset.vocabulary
        if AS_RUN in vocabulary.files:
            tokens, is_lossless = _stored_tokens(dataset)
        else:  # each id is a word of its own
            tokens, is_lossless = [b" %08x " % id_ for id_ in range(vocabulary.id_limit)], False
        spelled, is_partial = [], np.zeros(len(tokens) + 1, bool)
        for id_, token in enumerate([*tokens, b" "]):
            try:
                spelled.append(fold(token.decode()))
            except UnicodeDecodeError:
                spelled.append(token.replace(_BETWEEN_RUNS.encode(), b" "))
                is_partial[id_] = True
        data, lengths = pack_bytes(spelled)
        return cls(data, edges_of(lengths), is_partial, is_lossless)

    @property
    def blank(self) -> int:
        return len(self.is_partial) - 1

    def spell(self, ids: Array, row_edges: Array) -> tuple[Array, Array]:
        """The folded text of some rows, each after a space, and the rows' edges in it."""
        # Spelling costs by the token, and indentation or punctuation can be many that all mean one gap.
        is_gap, is_needed = self._is_gap.take(ids), np.ones(len(ids), bool)
        is_needed[1:] = ~(is_gap[1:] & is_gap[:-1])
        needed = np.flatnonzero(is_needed)
        row_edges = needed.searchsorted(row_edges)
        symbols = np.insert(ids.take(needed).astype(np.int32), row_edges[:-1], self.blank)
        strings = self._strings
        if len(partial := np.flatnonzero(self.is_partial.take(symbols))):
            strings = self._with_runs(symbols, partial)
        text, edges = _take(strings, symbols)
        return text, edges[row_edges + np.arange(len(row_edges))]

    @cached_property
    def _is_gap(self) -> Array:
        """Whether an id spells spaces and nothing else."""
        spaces = np.diff(edges_of(self.data == ord(" "))[self.edges])
        return np.asarray((spaces > 0) & (spaces == np.diff(self.edges)))

    @cached_property
    def _strings(self) -> Any:
        """With two more: the mark between runs, and nothing."""
        end = int(self.edges[-1])
        data = np.append(self.data, np.uint8(ord(_BETWEEN_RUNS)))
        return _strings_of(data, np.append(self.edges, [end + 1, end + 1]))

    @cached_property
    def _characters(self) -> _Characters:
        return _Characters()

    def _with_runs(self, symbols: Array, partial: Array) -> Any:
        """Neighbouring partial tokens spell whole characters. Each such run becomes a new symbol, in place."""
        import pyarrow as pa

        between_runs, nothing, first_new = self.blank + 1, self.blank + 2, self.blank + 3
        run_starts = np.flatnonzero(np.diff(partial, prepend=-2) > 1)
        raw, _ = _take(self._strings, np.insert(symbols[partial], run_starts, between_runs))
        codes = np.frombuffer(raw.tobytes().decode(errors="replace").encode("utf-32-le"), "<u4")
        folded, edges = self._characters.fold(codes)
        runs = _strings_of(folded, edges[np.append(codes == ord(_BETWEEN_RUNS), True)])
        symbols[partial] = nothing
        symbols[partial[run_starts]] = first_new + np.arange(len(run_starts))
        return pa.concat_arrays([self._strings, runs])


def _strings_of(data: Array, edges: Array) -> Any:
    import pyarrow as pa

    buffers = [None, pa.py_buffer(edges.astype(np.int32)), pa.py_buffer(data)]
    return pa.Array.from_buffers(pa.binary(), len(edges) - 1, buffers)


def _take(strings: Any, numbers: Array) -> tuple[Array, Array]:
    """Some strings end to end, and their edges. `pa.array` is avoided, since it imports pandas."""
    import pyarrow as pa

    indices = pa.Array.from_buffers(pa.int32(), len(numbers), [None, pa.py_buffer(numbers)])
    _, offsets, data = strings.take(indices).buffers()
    edges = np.frombuffer(offsets, np.int32, len(numbers) + 1)
    return np.frombuffer(data, np.uint8, edges[-1]), edges


def _stored_tokens(dataset: Dataset) -> tuple[list[bytes], bool]:
    """And whether they lose nothing."""
    name = f"{dataset.vocabulary.folder}/{AS_RUN}"
    try:
        config = json.loads(dataset.folder.read(name) or b"")
        is_lossless = _is_byte_level(config) and config["normalizer"] in (None, {"type": "NFC"})
        return token_bytes(config, dataset.vocabulary.id_limit), is_lossless
    except (ValueError, LookupError, TypeError) as error:
        raise DataError(f"{dataset.folder / name} is damaged: {error}") from None


def token_bytes(config: dict[str, Any], id_limit: int) -> list[bytes]:
    """What each id adds to a text, from a `tokenizer.json`. A special token only separates words."""
    model, tokens = config["model"], [b" "] * id_limit
    vocab = model["vocab"]
    ids = vocab if isinstance(vocab, dict) else {token: id_ for id_, (token, _score) in enumerate(vocab)}
    bytes_of = _spelling_rule(config)
    for token, id_ in ids.items():
        tokens[id_] = bytes_of(token)
    for added in config["added_tokens"]:
        tokens[added["id"]] = b" " if added["special"] else added["content"].encode()
    return tokens


def _is_byte_level(config: dict[str, Any]) -> bool:
    return '"type": "ByteLevel"' in json.dumps([config["pre_tokenizer"], config["decoder"]])


def _spelling_rule(config: dict[str, Any]) -> Callable[[str], bytes]:
    model, is_byte_level = config["model"], _is_byte_level(config)
    joining, ending = model.get("continuing_subword_prefix"), model.get("end_of_word_suffix")
    byte_of = _byte_level_alphabet()

    def bytes_of(token: str) -> bytes:
        before = after = b""
        if joining or model["type"] == "WordLevel":
            before = b"" if joining and token.startswith(joining) else b" "
            token = token.removeprefix(joining or "")
        if ending and token.endswith(ending):
            token, after = token.removesuffix(ending), b" "
        if is_byte_level:
            return before + token.translate(byte_of).encode("latin-1", "replace") + after
        if byte := _BYTE_TOKEN.fullmatch(token):
            return bytes.fromhex(byte[1])
        return before + token.encode() + after  # SentencePiece's mark for a space is a symbol, and folds to one

    return bytes_of


def _byte_level_alphabet() -> dict[int, int]:
    """Byte-level tokenizers write the bytes that Latin-1 cannot print as the characters from U+0100 on."""
    unprintable = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
    return {0x100 + number: byte for number, byte in enumerate(unprintable)}


@dataclass
class RoundTrip(Lazy):
    """What a dataset's tokenizer leaves of a text, which is all that its rows can hold of it."""

    dataset: Dataset
    spelling: Spelling

    def __call__(self, texts: list[str]) -> list[str]:
        if self.spelling.is_lossless:
            return texts
        rows = [encoding.ids for encoding in self._tokenizer.encode_batch_fast(texts, add_special_tokens=False)]
        text, edges = self.spelling.spell(np.fromiter(chain(*rows), np.int32), edges_of(list(map(len, rows))))
        return [text[low:high].tobytes().decode() for low, high in pairwise(edges.tolist())]

    @cached_property
    def _tokenizer(self) -> Any:
        from tokenizers import Tokenizer

        return Tokenizer.from_buffer(self.dataset.folder.read(f"{self.dataset.vocabulary.folder}/{AS_RUN}"))
