"""A supervised fastText model, as a `Classifier`."""

import re
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from shardmill.base.arrays import Array
from shardmill.base.errors import DataError
from shardmill.base.faults import raise_if_machine_fault
from shardmill.jobs.annotate.classifier import fasttext_loops
from shardmill.jobs.annotate.classifier.fasttext_file import PlainLayout
from shardmill.jobs.annotate.classifier.model import Classifier, Predictions
from shardmill.jobs.models.files import ModelFile

_END_OF_LINE = re.compile(rb"</s>(?<![^\s\0]</s>)(?![^\s\0])")  # as a whole word


@dataclass(kw_only=True)
class FastTextClassifier(Classifier):
    """Gives the probabilities of the library's `predict`, which adds 0.00001 to each."""

    file: ModelFile

    def __str__(self) -> str:
        return str(self.file)

    def identity(self) -> dict[str, object]:
        return {"weights": self.file.sha256}

    def predict(self, texts: list[str], label: int | None) -> Predictions:
        model, number_of = self._loaded
        labels, scores = np.full(len(texts), -1), np.zeros(len(texts))
        for row, text in enumerate(texts):
            try:
                ranked = model.predict(_as_a_line(text) + b"\n", 1 if label is None else -1, 0.0, "replace")
            except RuntimeError as error:
                raise_if_machine_fault(error)
                raise self._gives_nan() from None
            if ranked:  # else it knows none of the words
                labels[row] = wanted = number_of[ranked[0][1]] if label is None else label
                # Under hierarchical softmax, the labels below 0.00001 are left out.
                scores[row] = next((score for score, name in ranked if number_of[name] == wanted), 0.0)
        return Predictions(labels, scores, is_truncated=np.zeros(len(texts), bool))

    def _gives_nan(self) -> DataError:
        return DataError(f"The model {self} gives NaN: it is damaged, or its training has diverged.")

    @cached_property
    def _loaded(self) -> tuple[Any, dict[str, int]]:
        """The C++ object, which takes bytes and works alike in all of fastText's forks, and each label's number."""
        import fasttext

        try:
            model = fasttext.load_model(self.file.local_path())
        except DataError:
            raise
        except ValueError as error:
            raise DataError(f"The model {self} cannot be loaded: {error}") from None
        self.file.local_path()  # raises if the file was being replaced meanwhile
        return model.f, {name: number for number, name in enumerate(model.get_labels(on_unicode_error="replace"))}


@dataclass(kw_only=True)
class PlainFastTextClassifier(FastTextClassifier):
    """Gives the same probabilities by compiled loops, for the kind of model that those know."""

    layout: PlainLayout

    def predict(self, texts: list[str], label: int | None) -> Predictions:
        vocabulary, inputs, outputs = self._arrays
        sizes = self.layout.words, self.layout.word_ngrams, self.layout.buckets
        scores, is_read = np.zeros((len(texts), len(self.labels)), np.float32), np.zeros(len(texts), bool)
        for number, text in enumerate(texts):
            line = np.frombuffer(_as_a_line(text) + b" </s> ", np.uint8)
            if len(rows := fasttext_loops.rows_of_line(line, *vocabulary, *sizes)):
                scores[number], is_read[number] = fasttext_loops.probabilities(rows, inputs, outputs), True
        if np.isnan(scores).any():
            raise self._gives_nan()
        labels = scores.argmax(1) if label is None else np.full(len(texts), label)
        chosen = scores[np.arange(len(texts)), labels].astype(np.float64)
        return Predictions(np.where(is_read, labels, -1), chosen, is_truncated=np.zeros(len(texts), bool))

    @cached_property
    def _arrays(self) -> tuple[tuple[Array, Array, Array], Array, Array]:
        """The dictionary with its index, and the two matrices. They are copies, since a mapped file could change."""
        path, layout = self.file.local_path(), self.layout

        def matrix(rows: int, start: int) -> Array:
            return np.fromfile(path, "<f4", rows * layout.dimensions, offset=start).reshape(rows, layout.dimensions)

        size = layout.dictionary_stop - layout.dictionary_start
        dictionary = np.fromfile(path, np.uint8, size, offset=layout.dictionary_start)
        inputs = matrix(layout.words + layout.buckets, layout.inputs_start)
        outputs = matrix(len(self.labels), layout.outputs_start)
        self.file.local_path()  # raises if the file was being replaced meanwhile
        index = fasttext_loops.index_dictionary(dictionary, layout.words + len(self.labels))
        return (dictionary, *index), inputs, outputs


def _as_a_line(text: str) -> bytes:
    """fastText stops reading at a newline, and also at the word `</s>`, by which it knows one."""
    return _END_OF_LINE.sub(b"", text.encode(errors="replace").replace(b"\n", b" "))
