"""What `annotate --model` asks of a model, whichever library runs it."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from shardmill.base.arrays import Array, Lazy


class Predictions(NamedTuple):
    """One label and its score for each text of a batch."""

    labels: Array  # by their numbers. -1 where the model has found nothing to read
    scores: Array
    is_truncated: Array
    max_length: int | None = None  # the tokens that a truncated text has kept


@dataclass(kw_only=True)
class Classifier(Lazy):
    """A pinned model. Making one on the driver does not load it; a worker does that on first use."""

    labels: list[str]
    is_regressor: bool = False  # whether its scores are raw values, and no probabilities

    def identity(self) -> dict[str, object]:
        """All that shapes the scores, by name. That does not include where the model lies."""
        raise NotImplementedError

    def predict(self, texts: list[str], label: int | None) -> Predictions:
        """Each text's score for that label, or without one for its best label."""
        raise NotImplementedError

    def __reduce__(self) -> tuple[Any, ...]:
        """Each split is a stage that sends its work anew. A worker then goes on with the model that it has loaded."""
        return _in_this_worker, (type(self), self.__getstate__())


_last_received: list[Classifier] = []


def _in_this_worker(kind: type[Classifier], fields: dict[str, Any]) -> Classifier:
    if (received := [kind(**fields)]) != _last_received:
        _last_received[:] = received
    return _last_received[0]
