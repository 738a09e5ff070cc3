"""Checking a fastText file, and reading its labels, without loading it.

fastText trusts its files. If one ends within the dictionary, it allocates memory until the process is killed. If one
ends within the weights, it takes the rest for zeros and gives wrong scores in silence. So the driver first walks the
file's structure, which takes little memory, since it steps over the weights.

A file has a signature, the training arguments, the dictionary with the labels at its end, and two matrices. In a
quantized file, a table of the n-grams that were kept follows the dictionary.
"""

import re
import struct
from typing import Any, BinaryIO, NamedTuple

from shardmill.base.arrays import ranges
from shardmill.base.errors import DataError
from shardmill.jobs.annotate.classifier.labels import FASTTEXT_PREFIX
from shardmill.storage.files import Source

_MAGIC, _VERSIONS = struct.pack("<i", 793712314), (11, 12)
_SUPERVISED = 3
_HIERARCHICAL_SOFTMAX, _SOFTMAX, _LOSSES = 1, 3, range(1, 5)
_CENTROIDS = 256  # of a product quantizer
_ENTRY = rb"([^\0]*+)\0.{8}(.)"  # a word, its count, and whether it is a label
_ENTRIES_AT_ONCE = 4096
_OTHER_FILES = {
    b"version https://git-lfs": "It is a pointer of Git LFS: run `git lfs pull`.",
    b"\x1f\x8b": "It is compressed with gzip: unpack it.",
    b"<": "It looks like a web page: download the file itself.",
    b"": "For a transformers model, name its folder. Call any other model from a --map function.",
}


class _Arguments(NamedTuple):
    dimensions: int
    window: int
    epochs: int
    least_count: int
    negatives: int
    word_ngrams: int
    loss: int
    model: int
    buckets: int
    shortest_subword: int
    longest_subword: int
    update_rate: int
    sampling: float


class PlainLayout(NamedTuple):
    """Where the parts of a model lie that has no subwords, no quantization, and a softmax."""

    words: int
    word_ngrams: int
    buckets: int
    dimensions: int
    dictionary_start: int
    dictionary_stop: int
    inputs_start: int
    outputs_start: int


class Contents(NamedTuple):
    labels: list[str]  # without their prefix
    layout: PlainLayout | None  # if the model is of that kind


def read_contents(source: Source) -> Contents:
    """What a classifier's file holds. Raises unless it is whole, and of a supervised model."""
    with source.open() as file:
        if not (start := file.read(32)).startswith(_MAGIC):
            advice = next(advice for signature, advice in _OTHER_FILES.items() if start.startswith(signature))
            raise DataError(f"{source} is not a fastText model. {advice if start else 'It is empty.'}")
        file.seek(len(_MAGIC))
        return _Walk(source, file).contents()


class _Walk:
    """One pass through a file, from behind its signature."""

    def __init__(self, source: Source, file: BinaryIO) -> None:
        self._source, self._file = source, file

    def contents(self) -> Contents:
        arguments = self._arguments()
        entries, words, label_count, _tokens, kept_ngrams = self._unpack("iiiqq")
        self._expect(words >= 0 and label_count >= 0 and entries == words + label_count, "dictionary")
        if label_count < (2 if arguments.loss in (_SOFTMAX, _HIERARCHICAL_SOFTMAX) else 1):
            raise DataError(
                f"{self._source} has {label_count} label{'s' * (not label_count)}, so it cannot tell texts apart. "
                f"Train it on lines of several kinds, each with a label such as {FASTTEXT_PREFIX}hq."
            )
        dictionary_start = self._file.tell()
        for start, stop in ranges(0, words, _ENTRIES_AT_ONCE):
            self._entries(stop - start)
        labels = re.findall(_ENTRY, self._entries(label_count), re.DOTALL)
        self._expect(all(is_label == b"\1" for _, is_label in labels), "dictionary")
        dictionary_stop = self._file.tell()
        self._skip(8 * max(kept_ngrams, 0))

        [is_quantized], input_rows = self._unpack("?"), words + (arguments.buckets if kept_ngrams < 0 else kept_ngrams)
        inputs_start = self._matrix(input_rows, arguments.dimensions, is_quantized)
        [has_quantized_output] = self._unpack("?")
        outputs_start = self._matrix(label_count, arguments.dimensions, is_quantized and has_quantized_output)

        names = [label.decode(errors="replace").removeprefix(FASTTEXT_PREFIX) for label, _ in labels]
        if is_quantized or kept_ngrams >= 0 or arguments.longest_subword > 0 or arguments.loss != _SOFTMAX:
            return Contents(names, None)
        sizes = words, arguments.word_ngrams, arguments.buckets, arguments.dimensions
        return Contents(names, PlainLayout(*sizes, dictionary_start, dictionary_stop, inputs_start, outputs_start))

    def _arguments(self) -> _Arguments:
        [version], arguments = self._unpack("i"), _Arguments(*self._unpack("12id"))
        if version not in _VERSIONS:
            raise DataError(f"{self._source} has version {version} of fastText's format. Only 11 and 12 can be read.")
        if arguments.model != _SUPERVISED:
            raise DataError(f"{self._source} holds word vectors, and is no classifier. Name a supervised model.")
        hashes_ngrams = arguments.word_ngrams > 1 or (arguments.longest_subword > 0 and version > 11)
        self._expect(arguments.loss in _LOSSES and arguments.buckets >= hashes_ngrams, "header")
        return arguments

    def _entries(self, count: int) -> bytes:
        """The bytes of the dictionary's next entries, whose lengths only they themselves tell."""
        start, data = self._file.tell(), b""
        while not (found := re.match(rb"(?:[^\0]*+\0.{9}){%d}" % count, data, re.DOTALL)):
            self._expect(len(data) < 1 << 26, "dictionary")
            if not (more := self._file.read(max(len(data), 1 << 16))):
                raise self._cut_short()
            data += more
        self._file.seek(start + found.end())
        return found[0]

    def _matrix(self, rows: int, columns: int, is_quantized: bool) -> int:
        """Step over a matrix, and give where it starts behind its shape."""
        has_norms = is_quantized and self._unpack("?")[0]
        self._expect(self._unpack("qq") == (rows, columns) and columns > 0, "weights")
        start = self._file.tell()
        if is_quantized:
            [code_bytes] = self._unpack("i")
            self._skip(code_bytes)
            self._expect(code_bytes == rows * self._quantizer(columns), "weights")
        else:
            self._skip(4 * rows * columns)
        if has_norms:
            self._skip(rows)
            self._quantizer(1)
        return start

    def _quantizer(self, columns: int) -> int:
        """Step over a product quantizer, and give the number of its parts."""
        dimensions, parts, part_size, last_size = self._unpack("4i")
        self._expect(dimensions == columns == (parts - 1) * part_size + last_size, "weights")
        self._skip(4 * dimensions * _CENTROIDS)
        return int(parts)

    def _unpack(self, layout: str) -> tuple[Any, ...]:
        if len(data := self._file.read(size := struct.calcsize(f"<{layout}"))) < size:
            raise self._cut_short()
        return struct.unpack(f"<{layout}", data)

    def _skip(self, size: int) -> None:
        self._expect(size >= 0, "weights")
        if (stop := self._file.tell() + size) > self._source.size:
            raise self._cut_short()
        self._file.seek(stop)

    def _expect(self, condition: bool, part: str) -> None:
        if not condition:
            raise DataError(f"{self._source} is damaged in its {part}, or was not written by fastText. Fetch it again.")

    def _cut_short(self) -> DataError:
        return DataError(
            f"{self._source} ends within the model, after {self._source.size:,} bytes: the download or the copy is "
            "probably incomplete. Fetch it again."
        )
