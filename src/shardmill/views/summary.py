"""What a command returns. `str()` gives what it prints, and `dataclasses.asdict` what `--json` prints."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from shardmill.base.errors import listing, printable

if TYPE_CHECKING:
    from shardmill.formats.dataset.kinds import Traits

_MOST_SOURCES, _MOST_FIELDS, _MOST_VALUES = 20, 30, 3
_LONGEST_BAR = 40
Line = tuple[str, str]


@dataclass
class Summary:
    """The result of a command: what the command did, and what the dataset holds now.

    The fields always describe the whole dataset, and so does the text from `info`. The text from a job gives only the
    job's `changes`.
    """

    path: str
    status: str  # written, appended, unchanged, planned or pruned; from `info`, complete, unfinished or damaged

    # What the command did
    units: int = 0
    resumed_units: int = 0
    remarks: list[str] = field(default_factory=list)
    passed_over: list[str] = field(default_factory=list)
    plan: dict[str, Any] = field(default_factory=dict)
    files: list[str] = field(default_factory=list)

    # What the dataset holds
    kind: str | None = None
    version: int | None = None
    fingerprint: str | None = None
    options: dict[str, Any] = field(default_factory=dict)
    tokenizer: dict[str, Any] | None = None
    engine: str | None = None
    engine_reason: str | None = None
    boundaries: bool = True
    rewritten_from: list[str] = field(default_factory=list)  # the datasets that its rows were read from
    splits: dict[str, dict[str, int]] = field(default_factory=dict)
    ledger: dict[str, Any] = field(default_factory=dict)
    losses: list[str] = field(default_factory=list)
    fields: dict[str, int] = field(default_factory=dict)
    duplicate_keys: int = 0
    banks: dict[str, dict[str, Any]] = field(default_factory=dict)

    # From `info` alone
    sources: list[dict[str, Any]] = field(default_factory=list)
    histogram: dict[str, int] = field(default_factory=dict)

    stages: dict[str, dict[str, int]] = field(default_factory=dict)  # `units` and `resumed_units` of each
    findings: dict[str, Any] = field(default_factory=dict)  # the counts behind a job's remarks
    attributes: dict[str, dict[str, Any]] = field(default_factory=dict)  # `info` adds their distributions
    selections: dict[str, dict[str, Any]] = field(default_factory=dict)
    duplicate_groups: list[dict[str, Any]] = field(default_factory=list)  # the largest, from `info` alone
    # From a job alone: the `splits`, `ledger` and `losses` of the rows that it wrote, and its `attachments` by name
    changes: dict[str, Any] = field(default_factory=dict)
    split: str | None = None  # from `info --split`: the one that the distributions, lengths and sources are of
    recipe: str | None = None  # from `info --recipe`, which prints nothing else

    def __str__(self) -> str:
        if self.recipe:
            return self.recipe
        tells_of_rows = self.changes["splits"] if self.changes else self.kind
        heading = f"{self.path}: {self.kind}, {self.status}" if tells_of_rows else f"{self.path}: {self.status}"
        body = [f"  {name:<12} {text}" for name, text in (*self.lines(), *self._plot_lines())]
        return "\n".join(printable(line).replace("\n", "\\n") for line in (heading, *body, *self.remarks))

    def lines(self) -> Iterator[Line]:
        """The facts of the text, each with its label."""
        if self.changes:
            yield from self._job_lines(**self.changes)
        elif self.kind:
            yield from self._dataset_lines()
        yield from self._run_lines()

    @property
    def _traits(self) -> "Traits":
        from shardmill.formats.dataset.kinds import KINDS  # its package imports NumPy, which --help must not wait for

        return KINDS[self.kind or ""]

    def _dataset_lines(self) -> Iterator[Line]:
        if self.split:
            yield "only", f"{self.split}: the attributes, lengths and sources below are of its rows"
        yield from ((name, self._counts(counts)) for name, counts in self.splits.items())
        yield from self._content_lines()
        yield from _engine_line(self.engine, self.engine_reason)
        yield from (("read from", url) for url in self.rewritten_from)
        yield from self._attachment_lines([*self.banks, *self.attributes, *self.selections])
        yield from _ledger_lines(self.ledger, self.losses, self._traits)
        yield "fingerprint", self.fingerprint or ""

    def _job_lines(
        self, splits: dict[str, Any], ledger: Any, losses: list[str], attachments: list[str]
    ) -> Iterator[Line]:
        for name, added in splits.items():
            total = f" added; now {self._counts(self.splits[name])}" if self.status == "appended" else ""
            yield name, self._counts(added) + total
        if splits:
            yield from self._duplicate_keys_line() if self.status == "appended" else self._content_lines()
            yield from _engine_line(self.engine, self.engine_reason)
            yield from _ledger_lines(ledger, losses, self._traits)
        yield from self._attachment_lines(attachments)

    def _counts(self, counts: dict[str, int]) -> str:
        labels = {"rows": self._traits.rows_name if self.boundaries else "chunks"}
        labels |= {"trained": "of them trained", "prompt": "of them in prompts"}
        return ", ".join(f"{count:,} {labels.get(what, what)}" for what, count in counts.items())

    def _content_lines(self) -> Iterator[Line]:
        if not self.boundaries:
            yield "boundaries", "unknown: imported from a format that has none"
        if self.tokenizer:
            name = self.tokenizer["name"] or "unknown"
            yield "tokenizer", f"{name}, {self.tokenizer['size']:,} ids, stored as {self.tokenizer['dtype']}"
        if self._traits.is_index:
            shares = [f"{name} {_share(count, self.splits['train']['rows'])}" for name, count in self.fields.items()]
            yield "fields", ", ".join(shares[:_MOST_FIELDS])
        yield from self._duplicate_keys_line()

    def _duplicate_keys_line(self) -> Iterator[Line]:
        if self.duplicate_keys or (self._traits.is_index and not self.changes):
            yield "shared keys", f"{self.duplicate_keys:,} keys belong to several samples"

    def _attachment_lines(self, names: list[str]) -> Iterator[Line]:
        from shardmill.formats.rows.signals import STATISTICS  # it imports NumPy, which --help must not wait for

        statistics = STATISTICS.keys() if STATISTICS.keys() <= self.attributes.keys() & names else set[str]()
        for name in (name for name in names if name not in statistics):
            if bank := self.banks.get(name):
                yield "bank", f"{name}: {_bank(bank)}"
            elif attribute := self.attributes.get(name):
                yield "attribute", f"{name}: {attribute['type']}, from {attribute['made_from']}{_staleness(attribute)}"
                if "distribution" in attribute:
                    yield "", _distribution(attribute["distribution"])
            else:
                yield from self._selection_lines(name, self.selections[name])
        if statistics:
            first = self.attributes[min(statistics)]
            what = f"{len(statistics)} statistics of the filters (gopher_*, c4_*, fineweb_*)"
            yield "attributes", f"{what}, from {first['made_from']}{_staleness(first)}: see `info --json` or `--html`"

    def _selection_lines(self, name: str, selection: dict[str, Any]) -> Iterator[Line]:
        tokens = f", {selection['tokens']:,} tokens" if "tokens" in selection else ""
        rows, distinct = selection["rows"], selection.get("distinct_rows", selection["rows"])
        share = f"{distinct / selection['of']:.1%}"
        share = share if rows == distinct else f"{share}, with repeats of {distinct:,}"
        kept = f"{rows:,} {self._traits.rows_name} ({share}){tokens}"
        yield "selection", f"{name}: {kept}, from {selection['made_from']}{_staleness(selection)}"
        if selection["dropped"] and not self.changes:  # `select` has a remark on them
            yield "", "dropped: " + ", ".join(f"{count:,} {why}" for why, count in selection["dropped"].items())

    def _run_lines(self) -> Iterator[Line]:
        if self.plan:
            yield from _engine_line(self.plan.get("engine"), self.plan.get("engine_reason"))
            yield "sources", f"{len(self.plan['sources']):,}, {self.plan['input_bytes'] / 1e6:,.1f} MB"
            yield from (("", url) for url in self.plan["sources"][:_MOST_SOURCES])
            labels = {"estimated_tokens": "tokens", "estimated_samples": "samples"}
            guesses = [f"{self.plan[key]:,} {label}" for key, label in labels.items() if key in self.plan]
            if (size := self.plan.get("estimated_output_bytes")) is not None:
                yield "estimate", ", ".join([*guesses, f"{size / 1e6:,.1f} MB of output"])
            if (size := self.plan.get("estimated_working_bytes")) is not None:
                most = f"up to {self.plan['most_working_bytes'] / 1e6:,.1f} MB if most rows are duplicates"
                yield "", f"{size / 1e6:,.1f} MB more of working disk while it runs, and {most}"
        if self.status == "unfinished" and self.units:
            yield "units", f"{self.resumed_units:,} of {self.units:,} done"
        elif self.resumed_units or (self.plan and self.units):
            yield "units", f"{self.units:,}" + (f", {self.resumed_units:,} done before" if self.resumed_units else "")
        if len(self.stages) > 1 and self.resumed_units:
            later = list(self.stages.values())[1:]
            units, resumed = (sum(stage[count] for stage in later) for count in ("units", "resumed_units"))
            yield "", f"and {units:,} in later stages, {resumed:,} done before"
        if self.files:
            yield "files", listing([url.rpartition("/")[2] for url in self.files], 6)
        if self.passed_over:
            yield "passed over", listing(self.passed_over, _MOST_SOURCES)

    def largest_sources(self) -> dict[str, int]:
        """The tokens, or else the rows, of each of the largest sources, by its URL."""
        measure = "tokens" if self.tokenizer else "rows"
        by_size = sorted(self.sources, key=lambda source: source[measure], reverse=True)
        return {source["url"]: source[measure] for source in by_size[:_MOST_SOURCES]}

    def duplicates_by_row(self) -> dict[str, int]:
        """The sizes of the largest groups of duplicates, by a label for the row that each group keeps."""
        return {f"{g['split']} {g['row']:,}: {g['begins']!r}": g["duplicates"] for g in self.duplicate_groups}

    def _plot_lines(self) -> Iterator[Line]:
        if self.split in self.selections:
            from shardmill.formats.rows.funnel import funnel_table

            yield from _under_one_label(
                "funnel", list(funnel_table(self.selections[self.split]["funnel"], self._traits))
            )
        groups = [f"{count:>17,} of {row}" for row, count in self.duplicates_by_row().items()]
        yield from _under_one_label("duplicates", groups)
        tallest = max(self.histogram.values(), default=0)
        bars = [
            f"{lengths:>17} {count:>12,} {'#' * math.ceil(_LONGEST_BAR * count / tallest)}".rstrip()
            for lengths, count in self.histogram.items()
        ]
        yield from _under_one_label("lengths", bars)
        if largest := self.largest_sources():
            unit = "tokens" if self.tokenizer else self._traits.rows_name
            yield from _under_one_label("sources", [f"{count:>17,} {unit}  {url}" for url, count in largest.items()])
        if len(self.sources) > _MOST_SOURCES:
            yield "", f"and {len(self.sources) - _MOST_SOURCES:,} smaller ones: see --json"


def _under_one_label(label: str, texts: list[str]) -> Iterator[Line]:
    for number, text in enumerate(texts):
        yield label if number == 0 else "", text


def _staleness(attachment: dict[str, Any]) -> str:
    if count := attachment["newer_rows"]:
        return f"; made before the last {count:,} rows came"
    if changed := attachment.get("changed_since"):
        return f"; made before {listing(changed)} changed"
    return ""


def _distribution(found: dict[str, Any]) -> str:
    if "quartiles" in found:
        low, *middle, high = (f"{value:,.6g}" for value in found["quartiles"])
        parts = [
            f"{'lengths ' * found.get('of_lengths', False)}from {low} to {high}, with the quartiles {', '.join(middle)}"
        ]
    else:
        parts = [f"{count:,} {value}" for value, count in list(found["counts"].items())[:_MOST_VALUES]]
    if found.get("distinct", 0) > _MOST_VALUES:
        parts.append(f"{found['distinct']:,} different values")
    if found.get("infinite"):
        parts.append(f"{found['infinite']:,} infinite")
    if found["nulls"]:
        parts.append(f"{found['nulls']:,} null")
    return "; ".join(parts) + (f" (in a sample of {found['rows']:,} rows)" if found["is_sample"] else "")


def _share(count: int, total: int) -> str:
    return "100%" if count == total else f"{count:,} of {total:,}"


def _bank(bank: dict[str, Any]) -> str:
    shape = " x ".join(f"{size:,}" for size in (bank["rows"], *bank["shape"]))
    shape += "" if bank["shape"] else " of several shapes,"
    dropped = "".join(f", {count:,} with {reason}" for reason, count in bank["dropped"].items())
    lacking = f"{bank['samples_without_vector']:,} samples without a vector{dropped}"
    return f"{shape} {bank['dtype']}; {lacking}; {bank['vectors_without_sample']:,} vectors without a sample"


def _engine_line(engine: str | None, reason: str | None) -> Iterator[Line]:
    if engine:
        yield "engine", f"{engine}, because {reason}" if reason else engine


def _ledger_lines(ledger: dict[str, Any], losses: list[str], traits: "Traits") -> Iterator[Line]:
    dropped = "".join(f" + {count:,} dropped ({reason})" for reason, count in ledger["dropped"].items())
    yield "ledger", f"{ledger['read']:,} {'members ' * traits.is_index}read = {ledger['written']:,} written{dropped}"
    yield from (("note", f"{count:,} {note}") for note, count in ledger["notes"].items())
    yield from (("lost", loss) for loss in losses)
    if (unlisted := ledger["dropped"].get("error", 0) - len(losses)) > 0:
        yield "lost", f"{unlisted:,} more: see `shardmill info --losses`"
