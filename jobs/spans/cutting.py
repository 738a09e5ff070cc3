"""`tokenize DATASET --cut NAME`: the text of stored rows without the passages that `dedup --spans` has found.

A line or sentence is cut only if each of its windows has an earlier copy in a row that is read, or that is held out.
That copy is kept, or is cut in turn for a still earlier one. So whatever is cut remains somewhere: a sentence as a
whole, or window by window if it is longer than one. That would not hold for a sentence across two spans that merely
touch, so such a sentence stays.
"""

import codecs
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np

from shardmill.base.arrays import Array, Lazy, ranges
from shardmill.base.errors import DataError, listing
from shardmill.formats.dataset import Dataset
from shardmill.formats.rows.attributes import require_attribute
from shardmill.formats.rows.spans import START, STOP, SpanFacts, span_attributes, span_facts, spans_of, unbroken_runs
from shardmill.formats.rows.splits import Split
from shardmill.formats.table import TableReader
from shardmill.formats.table.column import Ragged
from shardmill.jobs.attach.held_out import excluded_by, in_selections
from shardmill.jobs.frame.build import Build
from shardmill.jobs.spans.sentences import without_sentences
from shardmill.jobs.spans.stand_ins import Roles, SpanStandIns
from shardmill.jobs.stored.tokens import TokenRows, decode_rows

_REVISION = 1  # raise it when the same spans give another text


@dataclass
class Cuts(Lazy):
    """The spans to cut from each stored split that is read. It holds no data, so it travels to the workers."""

    tables: dict[str, TableReader]
    min_tokens: int

    @property
    def identity(self) -> object:
        return [self.min_tokens, {split: reader.table.digests for split, reader in self.tables.items()}]

    def apply(self, rows: TokenRows) -> list[str]:
        """Each row's text without its spans. That is empty for a row which loses all its text."""
        stored = self._spans[rows.reader.split.stored_name]
        starts, stops = stored.bounds(rows.numbers)
        if not len(with_spans := np.flatnonzero(starts < stops)):
            return rows.text
        starts, stops = starts[with_spans], stops[with_spans]
        spans = stored.values.gather(starts, stops)
        spans[:, [START, STOP]] += np.repeat(rows.offsets[with_spans], stops - starts)[:, None]
        runs = unbroken_runs(spans, self.min_tokens)
        data, row_offsets, runs_in_bytes = _decoded(rows, runs)
        texts, first_runs = decode_rows(data, row_offsets), runs[:, 0].searchsorted(rows.offsets).tolist()
        for row in with_spans.tolist():
            own = runs_in_bytes[first_runs[row] : first_runs[row + 1]] - row_offsets[row]
            texts[row] = without_sentences(texts[row], _in_characters(data[row_offsets[row] :].data, own.tolist()))
        return texts

    @cached_property
    def _spans(self) -> dict[str, Ragged]:
        return {split: reader.ragged("span") for split, reader in self.tables.items()}


def check_cut(dataset: Dataset, name: str, splits: Sequence[str]) -> object:
    """Raise unless `name` is from `dedup --spans`, and covers these splits or selections. Gives the method, as JSON."""
    facts = _facts(dataset, name)
    for rows in (Split(dataset, each) for each in splits):
        require_attribute(dataset, name, rows.stored_name, rows.extent)
    return {"min_tokens": facts.min_tokens, "revision": _REVISION}


def plan_cuts(build: Build, dataset: Dataset, name: str, splits: Sequence[str]) -> Cuts:
    """Choose the copies that stay, given all the splits and selections that will be read.

    Where some rows are not read, that takes a few stages in `build`. A dry run leaves them out, and so may cut more.
    """
    facts, evidence = _facts(dataset, name), dataset.manifest.attributes[name].evidence
    read = [Split(dataset, each) for each in splits]
    excluded = sorted(set().union(*(excluded_by(dataset, each.name) for each in read if each.selection)))
    partly_read = {each.stored_name for each in read} - {each.name for each in read}
    tables, barred = {}, 0
    for split in dict.fromkeys(each.stored_name for each in read if len(each)):
        tables[split] = dataset.read(evidence[spans_of(split)])
        can_change = split in partly_read or ("train" in partly_read and _has_training_rows_before(facts, split))
        if can_change and not build.options.dry_run:
            roles = _ReadRows(dataset, split, list(splits), excluded)
            search = SpanStandIns.of(dataset, name, facts, split, roles)
            written, count = search.run(build, f"keep one copy in {split}", roles.identity)
            tables[split], barred = TableReader(build.folder, written.spans), barred + count
    if barred:
        build.outcome.remarks.append(
            f"{barred:,} spans are cut with no copy left in their place, since they have one in {listing(excluded)}, "
            "which counts as held out. If that is only a filter, write its condition in place of its name."
        )
    return Cuts(tables, facts.min_tokens)


@dataclass(frozen=True)
class _ReadRows:
    """The roles of a dataset's rows, when the stand-ins of `split` are chosen for a job that reads `names`."""

    dataset: Dataset
    split: str
    names: list[str]
    excluded: list[str]

    @property
    def identity(self) -> object:
        return [[Split(self.dataset, name).content for name in names] for names in (self.names, self.excluded)]

    def __call__(self, split: str, start: int, stop: int) -> Roles:
        is_read, nobody = in_selections(self.dataset, self.names, split, start, stop), np.zeros(stop - start, bool)
        if split == self.split:
            return Roles(is_read, is_read, in_selections(self.dataset, self.excluded, split, start, stop) & ~is_read)
        # Nothing stands in for a row of another split, unless that is a training row which this job drops.
        reads_training_rows = any(Split(self.dataset, name).stored_name == "train" for name in self.names)
        return Roles(nobody, is_read if split == "train" and reads_training_rows else ~nobody, nobody)


def _facts(dataset: Dataset, name: str) -> SpanFacts:
    if facts := span_facts(dataset, name):
        return facts
    url, known = dataset.folder.url, list(span_attributes(dataset))
    advice = f"It has {listing(known)}." if known else f"First run: shardmill dedup {url} --spans"
    raise DataError(f"--cut needs an attribute from `dedup --spans`, and {url} has none named {name!r}. {advice}")


def _has_training_rows_before(facts: SpanFacts, split: str) -> bool:
    order = [part.split for part in facts.parts]
    return "train" in order and split in order[order.index("train") :]


def _decoded(rows: TokenRows, places: Array) -> tuple[Array, Array, Array]:
    """A batch's text as bytes, the rows' offsets in those, and the offsets of some further places among its tokens."""
    tokens = np.append(rows.offsets, places)
    data, offsets = bytearray(), np.zeros(len(tokens), np.int64)
    for low, high in ranges(int(rows.offsets[0]), int(rows.offsets[-1]), rows.reader.batch_values):
        piece, id_offsets = rows.decode(low, high)
        data += piece.data
        offsets += id_offsets[(tokens - low).clip(0, high - low)]
    return np.frombuffer(data, np.uint8), offsets[: len(rows) + 1], offsets[len(rows) + 1 :].reshape(places.shape)


def _in_characters(data: memoryview, byte_ranges: list[list[int]]) -> list[tuple[int, int]]:
    """Turn ranges of a text's bytes into ranges of its characters. Each shrinks to those that it has whole."""
    decoder, characters = codecs.getincrementaldecoder("utf-8")("ignore"), 0
    whole_before, begun_before = {}, {}
    for last, place in pairwise([0, *sorted({place for bounds in byte_ranges for place in bounds})]):
        characters += len(decoder.decode(data[last:place]))
        unfinished, _ = decoder.getstate()
        whole_before[place], begun_before[place] = characters, characters + bool(unfinished)
    return [(begun_before[start], whole_before[stop]) for start, stop in byte_ranges]
