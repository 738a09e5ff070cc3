"""From a batch of texts to the value of each signal."""

from typing import Any

import numpy as np

from shardmill.base.arrays import Array
from shardmill.formats.rows.signals import FILTERS, SCRIPT
from shardmill.jobs.annotate.signals.characters import Characters
from shardmill.jobs.annotate.signals.lines import count_lines
from shardmill.jobs.annotate.signals.ngrams import DUPLICATE_SIZES, TOP_SIZES, repeated_characters
from shardmill.jobs.annotate.signals.words import Words


def signals_of(texts: list[str]) -> dict[str, Any]:
    """Each statistic, each verdict and the main script, by the name of its attribute."""
    characters = Characters.of(texts)
    statistics = _statistics(characters)
    verdicts = {
        verdict: np.all([rule.holds(statistics[rule.name]) for rule in rules], axis=0)
        for verdict, rules in FILTERS.items()
    }
    return statistics | verdicts | {SCRIPT: characters.main_scripts()}


def _statistics(characters: Characters) -> dict[str, Array]:
    lengths, by_line = characters.stops - characters.starts, count_lines(characters)
    words = Words.of(characters)
    by_word, repeated = words.counts, repeated_characters(words)
    newlines, hash_signs, ellipses = (characters.counts[name] for name in ("newlines", "hash_signs", "ellipses"))
    return {
        "gopher_word_count": by_word["content_words"],
        "gopher_mean_word_length": _ratio(by_word["content_chars"], by_word["content_words"]),
        "gopher_hash_ratio": _ratio(hash_signs, by_word["words"]),
        "gopher_ellipsis_ratio": _ratio(ellipses, by_word["words"]),
        "gopher_bullet_line_frac": _ratio(by_word["bullet_lines"], by_word["lines"]),
        "gopher_ellipsis_line_frac": _ratio(by_word["ellipsis_lines"], by_word["lines"]),
        "gopher_alpha_word_frac": _ratio(by_word["alpha_words"], by_word["words"]),
        "gopher_stop_word_count": np.bitwise_count(by_word["stop_word_bits"]),
        "gopher_dup_paragraph_frac": _ratio(by_line["dup_paragraphs"], by_line["paragraphs"]),
        "gopher_dup_paragraph_char_frac": _ratio(by_line["dup_paragraph_chars"], lengths),
        "gopher_dup_line_frac": _ratio(by_line["dup_lines"], by_line["lines"]),
        "gopher_dup_line_char_frac": _ratio(by_line["dup_line_chars"], lengths),
        **{f"gopher_top_{n}gram_char_frac": _ratio(repeated[:, n], by_word["hashed_chars"]) for n in TOP_SIZES},
        **{f"gopher_dup_{n}gram_char_frac": _ratio(repeated[:, n], by_word["hashed_chars"]) for n in DUPLICATE_SIZES},
        "c4_has_lorem_ipsum": by_word["lorem_ipsum_lines"] > 0,
        "c4_has_curly_bracket": by_word["curly_lines"] > 0,
        "c4_sentence_count": by_word["sentences"],
        "fineweb_punct_line_frac": _ratio(by_line["punct_lines"], by_line["visible_lines"]),
        "fineweb_short_line_frac": _ratio(by_line["short_lines"], by_line["visible_lines"]),
        "fineweb_dup_line_char_frac": _ratio(by_line["dup_visible_chars"], lengths - newlines),
        "fineweb_newline_ratio": _ratio(newlines, by_word["words"]),
    }


def _ratio(counts: Array, totals: Array) -> Array:
    """0 where there is nothing to divide by. A null would make a row neither pass nor fail a condition."""
    return np.asarray(np.divide(counts, totals, out=np.zeros(len(totals)), where=totals > 0))
