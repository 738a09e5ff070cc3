"""Language identification with the naive Bayes model of py3langid, and a score that a threshold can use.

The posterior of a whole text is no such score. It grows with the length, so it is 1.0 for a long page that is half
English and half German, and for most source code. A prefix is no better, since pages begin with menus and licences.

So a text is cut into windows of a few lines, of which an even sample is classified, each window alone and with the
library's tempered probabilities. A language's score is its mean probability over the windows: the expected share of the
text that is in that language. Prose scores near 1, a mixed text by its parts, and code or a few words low.

The model is that of langid.py (Lui and Baldwin, 2012), as retrained for py3langid by Adrien Barbaresi.
"""

import functools
import os
import unicodedata

import numpy as np
from py3langid.langid import MODEL_DIR, MODEL_FILE
from py3langid.modelio import load_model

from shardmill.base.arrays import Array, offsets_of, pack_bytes
from shardmill.base.errors import MachineError
from shardmill.jobs.annotate.language import windows
from shardmill.storage.files import Source

METHOD = 1  # raise it when a release gives a text other values
UNDETERMINED = "und"
_LEAST_SCORE = 0.1  # below it, the best language is a matter of chance
_NO_LANGUAGE = "zxx"  # the model's class for numbers and markup
# The model divides its probability among these even for clean prose, so a threshold would drop such a language whole.
# Each therefore scores the sum of its group.
RELATIVES = (("ar", "ary", "arz"), ("bs", "hr", "sr"), ("gom", "mr"), ("id", "ms"), ("nn", "no"), ("wuu", "yue", "zh"))


def installed_model() -> str:
    """A hash of the model that this machine's py3langid holds."""
    return Source.at(str(MODEL_DIR / MODEL_FILE)).sha256()[:16]


@functools.lru_cache(1)
def identifier_for(model: str) -> "Identifier":
    """The one identifier of this process. Raises unless its model has that hash."""
    if installed_model() != model:
        raise MachineError(
            f"Node {os.uname().nodename} has another release of py3langid than the driver. Install the same "
            "everywhere, or name it in --runtime-env."
        )
    return Identifier()


class Identifier:
    """The library's model, in the form that the compiled loops take. Loading it takes over half a second."""

    def __init__(self) -> None:
        weights, self._priors, classes, moves, state_rows, features = load_model(MODEL_DIR / MODEL_FILE)
        self._automaton = np.asarray(moves).reshape(-1, 256), np.asarray(state_rows), np.array(features, np.int32)
        self._weights, self._kinds = windows.fixed_point(weights), windows.character_kinds()
        self._classes = _Groups(classes)  # a language that has two scripts has a class for each
        self._languages = self._classes.names
        group_of = {language: group[0] for group in RELATIVES for language in group}
        self._relatives = _Groups([group_of.get(language, language) for language in self._languages])

    def identify(self, texts: list[str]) -> tuple[list[str], Array]:
        """Each text's language and score. A text in which no language stands out is `und`, with a score of 0."""
        shares = self._classes.sums(self._mean_probabilities(texts))
        shares[:, self._languages.index(_NO_LANGUAGE)] = 0
        pooled = self._relatives.sums(shares)
        best = np.where(self._relatives.numbers == pooled.argmax(1)[:, None], shares, -1).argmax(1)
        scores = pooled.max(1).astype(np.float64).round(3)
        is_determined = scores >= _LEAST_SCORE
        languages = np.where(is_determined, np.array(self._languages)[best], UNDETERMINED)
        return languages.tolist(), np.where(is_determined, scores, 0.0)

    def _mean_probabilities(self, texts: list[str]) -> Array:
        """For each text, the mean of each class's probability in its windows."""
        data, text_lengths = pack_bytes(list(map(_as_the_model_expects, texts)))
        sample, lengths, window_offsets = windows.sample(data, offsets_of(text_lengths))
        features = windows.features_in(sample, lengths, *self._automaton)
        scores = windows.log_likelihoods(features, lengths, self._weights)[:, : len(self._priors)] + self._priors
        scores /= np.sqrt(np.maximum(lengths, 1), dtype=np.float32)[:, None]  # the library's temperature
        probabilities = np.exp(scores - scores.max(1, keepdims=True))
        probabilities *= (windows.share_to_judge(sample, lengths, self._kinds) / probabilities.sum(1))[:, None]
        return np.asarray(np.add.reduceat(probabilities, window_offsets[:-1]) / np.diff(window_offsets)[:, None])


class _Groups:
    """Adds up the columns that have the same name."""

    def __init__(self, column_names: list[str]) -> None:
        names, self._firsts, self.numbers = np.unique(column_names, return_index=True, return_inverse=True)
        self.names: list[str] = names.tolist()
        self._others = np.setdiff1d(np.arange(len(column_names)), self._firsts).tolist()

    def sums(self, values: Array) -> Array:
        sums = values.take(self._firsts, axis=1)
        for column in self._others:
            sums[:, self.numbers[column]] += values[:, column]
        return sums


def _as_the_model_expects(text: str) -> bytes:
    """It has been trained on composed characters, and knows few words in capitals."""
    return unicodedata.normalize("NFC", text.lower() if text.isupper() else text).encode(errors="replace")
