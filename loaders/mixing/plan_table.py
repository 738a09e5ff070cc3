"""A schedule's plan as a table: the samples, tokens and epochs of each source, in each stage and in all."""

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, NamedTuple

from shardmill.base.errors import printable

if TYPE_CHECKING:
    from shardmill.loaders.mixing.schedule import Schedule


class _Amount(NamedTuple):
    samples: int = 0
    tokens: float | None = 0
    epochs: float = 0


def plan_table(schedule: "Schedule", batch_sizes: list[int | None] | None) -> str:
    """`batch_sizes` has each stage's, if they are to be shown."""
    layout, rows = schedule.layout, [("stage", "source", "share", "samples", "tokens", "epochs", "batch")]
    for number, (stage, stop) in enumerate(zip(layout.stages, layout.stops, strict=True)):
        batch = f"{batch_sizes[number]:,}" if batch_sizes and batch_sizes[number] else "-"
        rows += [(str(number + 1), *cells, batch) for cells in _cells(schedule, stage.shares, stage.start, stop)]
    rows += [("all", *cells, "") for cells in _cells(schedule, schedule.sources, 0, layout.size)]
    shown = [row if batch_sizes else row[:-1] for row in rows]
    forms = [
        f"{side}{max(map(len, column))}" for side, column in zip("<<>>>>>", zip(*shown, strict=True), strict=False)
    ]
    return "\n".join("  ".join(map(format, row, forms)).rstrip() for row in shown)


def _cells(
    schedule: "Schedule", names: Iterable[str], start: int, stop: int
) -> Iterator[tuple[str, str, str, str, str]]:
    """The name, share, samples, tokens and epochs of some sources within a range of positions."""
    numbers = schedule.source_numbers
    draws = [(firsts.tolist(), stops.tolist()) for firsts, stops in schedule.layout.draws_in(start, stop)]
    amounts = {
        name: _amount(
            schedule, numbers[name], [(firsts[numbers[name]], stops[numbers[name]]) for firsts, stops in draws]
        )
        for name in names
    }
    are_in_tokens = schedule.unit == "tokens" and all(each.tokens is not None for each in amounts.values())
    in_the_unit = {name: (each.tokens or 0) if are_in_tokens else each.samples for name, each in amounts.items()}
    total = sum(in_the_unit.values()) or 1
    for name, (samples, tokens, epochs) in amounts.items():
        share, own_tokens = in_the_unit[name] / total, "-" if tokens is None else f"{round(tokens):,}"
        yield printable(name), f"{share:.1%}", f"{samples:,}", own_tokens, f"{epochs:,.2f}"


def _amount(schedule: "Schedule", source: int, ranges_of_draws: list[tuple[int, int]]) -> _Amount:
    """Each form of a source that has grown counts with its own size and mean length."""
    passes, forms = schedule.passes_of(source), schedule.forms_of(source)
    by_range = (passes.draws_by_form(*draws) for draws in ranges_of_draws)
    counts = [sum(own) for own in zip([0] * len(forms), *by_range, strict=True)]
    lengths = [length for form in forms if (length := form.mean_length()) is not None]
    tokens = sum(count * length for count, length in zip(counts, lengths, strict=False))
    epochs = sum(count / max(size, 1) for count, size in zip(counts, passes.sizes, strict=True))
    return _Amount(sum(counts), tokens if len(lengths) == len(forms) else None, epochs)
