"""A supervised fastText model, as a `Classifier`."""

import re
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from shardmill.base.errors import DataError
from shardmill.base.faults import raise_if_machine_fault
from shardmill.jobs.annotate.classifier.model import Classifier, Predictions
from shardmill.jobs.models.files import ModelFile

_END_OF_LINE = b"</s>"
_END_OF_LINE_AS_A_WORD = re.compile(rb"(?<![^\s\0])</s>(?![^\s\0])")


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
                ranked = model.predict(_as_a_line(text), 1 if label is None else -1, 0.0, "replace")
            except RuntimeError as error:
                raise_if_machine_fault(error)
                raise DataError(f"The model {self} is damaged, or its training has diverged: {error}") from None
            if ranked:  # else it knows none of the words
                labels[row] = wanted = number_of[ranked[0][1]] if label is None else label
                # Under hierarchical softmax, the labels below 0.00001 are left out.
                scores[row] = next((score for score, name in ranked if number_of[name] == wanted), 0.0)
        return Predictions(labels, scores, is_truncated=np.zeros(len(texts), bool))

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


def _as_a_line(text: str) -> bytes:
    """fastText stops reading at a newline, and also at the word `</s>`, by which it knows one."""
    line = text.encode(errors="replace").replace(b"\n", b" ")
    return (_END_OF_LINE_AS_A_WORD.sub(b"", line) if _END_OF_LINE in line else line) + b"\n"
