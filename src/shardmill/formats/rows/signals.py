"""The rules of the Gopher, C4 and FineWeb filters, as bounds on the attributes that `annotate --signals` stores.

The verdicts, the explanations of `show` and the manual's tables and SQL all come from `FILTERS`. The thresholds are
those of datatrove's filters, which FineWeb was made with.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from shardmill.base.arrays import Array
from shardmill.formats.dataset import Dataset
from shardmill.formats.dataset.attachments import ValueType

SCRIPT = "main_script"  # the attribute that names the script of most of a row's letters
LATIN, NO_LETTERS = "Latin", "none"


@dataclass(frozen=True)
class Rule:
    """A statistic, with the bounds within which a row passes. Both are inclusive. A boolean passes if it is false."""

    name: str
    least: float | None = None
    most: float | None = None
    type: ValueType = "float"

    def holds(self, values: Any) -> Any:
        """Whether a value passes, or which of an array's do."""
        if self.type == "boolean":
            return np.logical_not(values)
        least, most = -np.inf if self.least is None else self.least, np.inf if self.most is None else self.most
        return (values >= least) & (values <= most)

    @property
    def sql(self) -> str:
        if self.type == "boolean":
            return f"not {self.name}"
        if self.least is not None and self.most is not None:
            return f"{self.name} between {self.least} and {self.most}"
        return f"{self.name} <= {self.most}" if self.least is None else f"{self.name} >= {self.least}"

    def failure(self, value: float) -> str:
        """Why a value fails, with as many digits as tell it from the threshold."""
        if self.type == "boolean":
            return f"{self.name} is true"
        side, bound = ("below", self.least) if self.least is not None and value < self.least else ("above", self.most)
        digits = next((digits for digits in range(3, 17) if round(value, digits) != bound), 17)
        return f"{self.name} is {round(value, digits):,}, {side} {bound:,}"


WORD_COUNT = Rule("gopher_word_count", 50, 100_000, "integer")
STOP_WORD_COUNT = Rule("gopher_stop_word_count", least=2, type="integer")
FILTERS: dict[str, list[Rule]] = {  # by the name of the verdict
    "passes_gopher": [
        WORD_COUNT,
        Rule("gopher_mean_word_length", 3, 10),
        Rule("gopher_hash_ratio", most=0.1),
        Rule("gopher_ellipsis_ratio", most=0.1),
        Rule("gopher_bullet_line_frac", most=0.9),
        Rule("gopher_ellipsis_line_frac", most=0.3),
        Rule("gopher_alpha_word_frac", least=0.8),
        STOP_WORD_COUNT,
        Rule("gopher_dup_paragraph_frac", most=0.3),
        Rule("gopher_dup_paragraph_char_frac", most=0.2),
        Rule("gopher_dup_line_frac", most=0.3),
        Rule("gopher_dup_line_char_frac", most=0.2),
        Rule("gopher_top_2gram_char_frac", most=0.2),
        Rule("gopher_top_3gram_char_frac", most=0.18),
        Rule("gopher_top_4gram_char_frac", most=0.16),
        Rule("gopher_dup_5gram_char_frac", most=0.15),
        Rule("gopher_dup_6gram_char_frac", most=0.14),
        Rule("gopher_dup_7gram_char_frac", most=0.13),
        Rule("gopher_dup_8gram_char_frac", most=0.12),
        Rule("gopher_dup_9gram_char_frac", most=0.11),
        Rule("gopher_dup_10gram_char_frac", most=0.1),
    ],
    "passes_c4": [
        Rule("c4_has_lorem_ipsum", type="boolean"),
        Rule("c4_has_curly_bracket", type="boolean"),
        Rule("c4_sentence_count", least=5, type="integer"),
    ],
    "passes_fineweb": [
        Rule("fineweb_punct_line_frac", least=0.12),
        Rule("fineweb_short_line_frac", most=0.67),
        Rule("fineweb_dup_line_char_frac", most=0.01),
        Rule("fineweb_newline_ratio", most=0.3),
    ],
}
STATISTICS = {rule.name: rule for rules in FILTERS.values() for rule in rules}
SIGNAL_TYPES: dict[str, ValueType] = {name: rule.type for name, rule in STATISTICS.items()}
SIGNAL_TYPES |= dict.fromkeys(FILTERS, "boolean")


def signals_in(dataset: Dataset) -> set[str]:
    """The verdicts and statistics that a dataset has. They are known by name and type, so copied ones count too."""
    return {name for name, each in dataset.manifest.attributes.items() if SIGNAL_TYPES.get(name) == each.type}


def lacks_stop_words(word_counts: Array, stop_word_counts: Array) -> Array:
    """Which rows are long enough for Gopher and yet lack English stop words, as text in another language does."""
    return np.asarray((word_counts >= WORD_COUNT.least) & ~STOP_WORD_COUNT.holds(stop_word_counts))
