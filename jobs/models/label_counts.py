"""How often a model has given each label, for a job's summary."""

from collections import Counter
from collections.abc import Iterable, Mapping

from shardmill.jobs.frame.findings import Finding

_PREFIX = "label "
_SHOWN = 8


def count_labels(labels: Iterable[str | None], texts: Iterable[str]) -> dict[str, Finding]:
    """The findings of one batch. Rows without text do not count."""
    counts = Counter(label for label, text in zip(labels, texts, strict=True) if text and label is not None)
    return {_PREFIX + label: Finding(count) for label, count in counts.items()}


def label_counts(findings: Mapping[str, Finding]) -> dict[str, int]:
    """The number of rows with each label, the most frequent first."""
    counts = {name.removeprefix(_PREFIX): each.count for name, each in findings.items() if name.startswith(_PREFIX)}
    return dict(sorted(counts.items(), key=lambda counted: (-counted[1], counted[0])))


def describe_counts(counts: Mapping[str, int]) -> str:
    """As in `en 912 (91.2%), de 80 (8.0%), and 8 with 3 more`."""
    total, (shown, rest) = sum(counts.values()), (list(counts)[:_SHOWN], list(counts)[_SHOWN:])
    text = ", ".join(f"{label} {counts[label]:,} ({counts[label] / total:.1%})" for label in shown)
    return text + f", and {sum(counts[label] for label in rest):,} with {len(rest):,} more" * bool(rest)
