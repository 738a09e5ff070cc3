"""The page's funnel of a selection: what is left after each step of its rule, and a few of the rows that it removes."""

from collections.abc import Iterator

from shardmill.formats.dataset import Dataset
from shardmill.formats.rows.funnel import Removed, funnel_of
from shardmill.views.images import sheet_of
from shardmill.views.markup import escaped, shortened
from shardmill.views.rows import Viewer

_EXAMPLE_TOKENS, _EXAMPLE_CHARACTERS = 200, 1000


def funnel_section(dataset: Dataset, name: str, is_unfolded: bool) -> Iterator[str]:
    """The bars are of tokens, or of rows where there are none. The examples show at once if `is_unfolded`."""
    selection, traits = dataset.manifest.selections[name], dataset.manifest.traits
    if not (steps := funnel_of(selection)):
        return
    viewer = Viewer(dataset, selection.split, most_tokens=_EXAMPLE_TOKENS)
    rows = selection.distinct.rows.rows + sum(step.rows for step in steps)
    values = selection.distinct.values + sum(step.values for step in steps)
    whole = max(values if traits.has_ids else rows, selection.values if traits.has_ids else selection.rows.rows, 1)

    def line(label: str, counts: tuple[int, int], sign: str, left: tuple[int, int]) -> str:
        cells = "".join(f'<td class="count">{sign}{count:,}' for count in counts[: 1 + traits.has_ids])
        parts = [("bar", left[traits.has_ids]), *([("bar gone", counts[traits.has_ids])] if sign else [])]
        bars = "".join(f'<div class="{kind}" style="width:{99.9 * size / whole:.2f}%"></div>' for kind, size in parts)
        return f'<tr><td>{label}{cells}<td class="plot">{bars}'

    yield f'<h2>The funnel of {escaped(name)}</h2><table class="funnel">'
    yield "<tr><th>" + "".join(
        f'<th class="count">{title}' for title in [traits.rows_name, *["tokens"] * traits.has_ids]
    )
    yield line(escaped(selection.rule.among if selection.rule else selection.split), (rows, values), "", (rows, values))
    for step in steps:
        rows, values = rows - step.rows, values - step.values
        nulls = f" ({step.nulls:,} null)" if step.nulls else ""
        yield line(f"<code>{escaped(step.step)}</code>{nulls}", (step.rows, step.values), "&minus;", (rows, values))
        if step.examples:
            yield f'<tr class="examples"><td colspan="4"><details{" open" * is_unfolded}>'
            yield "<summary>Some that it removes</summary>"
            yield from _examples(viewer, step)
            yield "</details>"
    yield line("<strong>kept</strong>", (rows, values), "", (rows, values))
    if selection.repetition:
        with_repeats = selection.rows.rows, selection.values
        yield line("<strong>with repeats</strong>", with_repeats, "", with_repeats)
    yield "</table>"


def _examples(viewer: Viewer, step: Removed) -> Iterator[str]:
    if viewer.dataset.manifest.traits.is_index:
        yield from sheet_of(viewer.index, step.examples)
        return
    for shown in map(viewer.row, step.examples):
        yield f"<h3>{escaped(shown.heading)}</h3><pre>\n{escaped(shortened(shown.text, _EXAMPLE_CHARACTERS))}</pre>"
