import json
import random
from collections import Counter
from itertools import islice

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from shardmill import DataError, UsageError
from shardmill.loaders import Packed, ResumableLoader, ResumableSampler, Schedule, SftExamples, TokenWindows

SPACING = 10**12


def source(name, size):
    """Its samples tell their source."""
    return range(ord(name) * SPACING, ord(name) * SPACING + size)


def by_source(samples):
    found = {}
    for sample in samples:
        found.setdefault(chr(sample // SPACING), []).append(sample)
    return found


def alone(name, size, count, seed):
    return Schedule({name: source(name, size)}, [(count, {name: 1})], seed).take(np.arange(count)).tolist()


def some_weights(rng, names):
    return {name: rng.choice([0.1, 1, 2.5, 30]) for name in rng.sample(list(names), rng.randint(1, len(names)))}


def cut_at(stages, position, rng):
    """The same past. The current stage ends here, or anywhere later."""
    kept = []
    for count, weights in stages:
        if position > count:
            kept.append((count, weights))
        elif position > 0:
            kept.append((position + rng.choice([0, 0, rng.randint(1, 50)]), dict(reversed(weights.items()))))
        position -= count
    return kept


@pytest.mark.parametrize("seed", range(40))
def test_stopping_anywhere_and_changing_the_future_repeats_and_loses_nothing(seed):
    rng, sizes, stages, state, seen = random.Random(seed), {}, [], None, []
    for name in "abcde":
        sizes[name] = rng.choice([1, 7, 40, 5000])
        stages = cut_at(stages, len(seen), rng)
        stages += [(rng.randint(12, 80), some_weights(rng, sizes)) for _ in range(rng.randint(1, 3))]
        sources = {name: source(name, sizes[name]) for name in rng.sample(list(sizes), len(sizes))}
        schedule, world, batch = Schedule(sources, stages, seed), rng.randint(1, 4), rng.randint(4, 12)
        assert schedule.take(np.arange(len(schedule))).tolist()[: len(seen)] == seen
        ranks = [ResumableLoader(schedule, batch, rank=rank, world_size=world) for rank in range(world)]
        for loader in ranks if state else ():
            loader.load_state_dict(state)
        steps = rng.choice([rng.randint(0, 12), 999])
        for shares in zip(*(list(islice(loader, steps)) for loader in ranks), strict=True):
            seen += torch.cat(shares).tolist()
        assert all(loader.state_dict() == ranks[0].state_dict() for loader in ranks)
        state = json.loads(json.dumps(ranks[-1].state_dict()))
    for name, own in by_source(seen).items():
        assert own == alone(name, sizes[name], len(own), seed)
        passes = [own[start : start + sizes[name]] for start in range(0, len(own), sizes[name])]
        assert all(len(set(one)) == len(one) for one in passes)


def test_a_sources_order_depends_on_its_name_the_seed_and_the_epoch():
    first, second = alone("a", 50, 100, 0)[:50], alone("a", 50, 100, 0)[50:]
    others = [second, sorted(first), alone("a", 50, 50, 1), [n - SPACING for n in alone("b", 50, 50, 0)]]
    assert all(sorted(other) == sorted(first) and other != first for other in others)


@pytest.mark.parametrize("seed", range(4))
def test_proportions_hold_in_every_run_of_samples_and_far_into_a_run(seed):
    rng = random.Random(seed)
    weights = {chr(65 + n): rng.random() ** 8 for n in range([2, 9, 60, 400][seed])} | {"A": rng.choice([0.1, 500])}
    schedule = Schedule({name: source(name, 99) for name in weights}, [(10**13, weights)])
    names = np.array(schedule.sources_of(rng.choice([0, 10**12]) + np.arange(5000)))
    for name, weight in weights.items():
        surplus = np.cumsum((names == name) - weight / sum(weights.values()))
        assert surplus.max() - surplus.min() < 3.5


def test_any_position_is_found_by_itself():
    stages = [(10**10, {"a": 1, "b": 2}), (3, {"b": 1}), (10**9, {"a": 0.3, "b": 0.1, "c": 0.6})]
    schedule = Schedule({name: source(name, 10**6) for name in "abc"}, stages)
    indices = np.array([0, 5, *range(10**10 - 9, 10**10 + 20), len(schedule) - 1])
    assert (
        schedule.take(indices).tolist()
        == [schedule[index] for index in indices]
        == [schedule[index] for index in indices[::-1]][::-1]
    )
    assert schedule.counts == {"a": 3_633_333_333, "b": 6_766_666_670, "c": 600_000_000}
    loader = ResumableLoader(schedule, 10)
    loader.skip(10**9)
    assert next(iter(loader)).tolist() == [schedule[10**10 + n] for n in range(10)]
    assert loader.sources[:3] == ["b"] * 3
    assert loader.sources == schedule.sources_of(10**10 + np.arange(10))


SOURCES = {"a": source("a", 30), "b": source("b", 30)}
STAGES = [(20, {"a": 1}), (40, {"a": 1, "b": 3})]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (
            {"stages": [STAGES[0], (40, {"a": 1, "b": 1})]},
            "stage 2, 'b' had a share of 0.75, and has 0.5 now.* to 10 samples",
        ),
        ({"stages": [(25, {"a": 1}), STAGES[1]]}, "stage 1 had run for 20 samples, and has 25 now"),
        ({"stages": [STAGES[0], (9, STAGES[1][1]), STAGES[1]]}, "stage 2 had run for 10 samples, and has 9 now"),
        ({"stages": STAGES[:1]}, "this one ends at sample 20"),
        ({"sources": SOURCES | {"b": source("b", 31)}}, "the source 'b' had other content"),
        ({"seed": 1}, "it has seed 0, and this loader has 1"),
    ],
)
def test_another_past_is_refused_with_what_differs(changes, message):
    loader = ResumableLoader(Schedule(SOURCES, STAGES), 10)
    loader.skip(3)
    ResumableLoader(Schedule(SOURCES, [(20, {"a": 7, "b": 0}), (10, {"a": 0.25, "b": 0.75})]), 5).load_state_dict(
        loader.state_dict()
    )
    with pytest.raises(DataError, match=message):
        ResumableLoader(Schedule(**{"sources": SOURCES, "stages": STAGES} | changes), 10).load_state_dict(
            loader.state_dict()
        )


def test_a_schedule_is_gone_through_once():
    loader = ResumableLoader(schedule := Schedule(SOURCES, STAGES), 7)
    batches = [batch.tolist() for batch in loader]
    assert len(batches) == len(loader) == 8
    with pytest.raises(UsageError, match="The schedule is over"):
        next(iter(loader))
    loader.load_state_dict(loader.state_dict())
    assert list(loader) == []
    sampler = ResumableSampler(schedule, 7)
    assert [batch.tolist() for batch in DataLoader(schedule, 7, sampler=sampler)] == batches
    sampler.set_epoch(1)
    with pytest.raises(UsageError, match="The schedule is over"):
        list(sampler)


def test_windows_come_as_their_sources_give_them_and_the_table_counts_tokens(tokens):
    sources = {"web": TokenWindows(tokens, 16), "dense": TokenWindows(tokens, 16, stride=3)}
    schedule = Schedule(sources, [(1000, {"web": 0.7, "dense": 0.3}), (100, {"dense": 1})])
    loader = ResumableLoader(schedule, 20, num_workers=1, multiprocessing_context="fork")
    for step, batch in enumerate(islice(loader, 3)):
        assert batch.equal(torch.stack([sources[sample.source][sample.index] for sample in loader.trace(step)]))
        assert Counter(loader.sources) == {"web": 14, "dense": 6}
        assert loader.trained_tokens == 20 * 16
    web, dense = map(len, sources.values())
    assert [line.split() for line in str(schedule).splitlines()] == [
        ["stage", "source", "share", "samples", "tokens", "epochs"],
        ["1", "web", "70.0%", "700", "11,200", f"{700 / web:.2f}"],
        ["1", "dense", "30.0%", "300", "4,800", f"{300 / dense:.2f}"],
        ["2", "dense", "100.0%", "100", "1,600", f"{100 / dense:.2f}"],
        ["all", "web", "63.6%", "700", "11,200", f"{700 / web:.2f}"],
        ["all", "dense", "36.4%", "400", "6,400", f"{400 / dense:.2f}"],
    ]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"max_epochs": 0.9}, "goes 1.00 times through 'a', and 1.00 times through 'b', and max_epochs is 0.9"),
        ({"stages": [(5, {"c": 1})]}, "Stage 1 names 'c'. The sources are 'a', 'b'"),
        ({"stages": [(0.5, {"a": 1})]}, "no positive whole number"),
        ({"stages": (5, {"a": 1})}, "must be a count of samples and weights"),
        ({"stages": [(5, {"a": -1, "b": 2})]}, "Stage 1 needs weights"),
        ({"stages": [(9, {"a": "1"})]}, "Stage 1 needs weights"),
        ({"sources": {"a": "web", "b": range(9)}}, "source .a. is a str"),
        ({"sources": SOURCES | {"b": []}}, "gives a weight to 'b', which is empty"),
        ({"sources": list(SOURCES.values())}, "Give the sources by name"),
    ],
)
def test_a_bad_plan_is_refused(changes, message):
    assert len(Schedule(SOURCES, [(6e1, {"a": 1, "b": 1})], max_epochs=1)) == 60
    with pytest.raises(UsageError, match=message):
        Schedule(**{"sources": SOURCES, "stages": STAGES} | changes)


def test_sources_that_cannot_share_a_batch_are_refused(examples):
    with pytest.raises(UsageError, match="Pack every source"):
        Schedule({"a": SftExamples(examples), "b": Packed(SftExamples(examples), 200)}, STAGES)


def test_a_small_source_gets_its_share_of_many_short_stages():
    sources, stages = {"a": source("a", 10**6), "b": source("b", 999)}, [(256, {"a": 0.999, "b": 0.001})] * 1000
    schedule = Schedule(sources, stages)
    drawn = by_source(schedule.take(np.arange(len(schedule))).tolist())
    assert len(set(drawn["b"])) == schedule.counts["b"] == 256
    assert Schedule(sources, stages, carry_rounding=False).counts["b"] == 0


@pytest.mark.parametrize("seed", range(6))
def test_rounding_does_not_add_up_however_the_weights_change(seed):
    rng, names = random.Random(seed), "abcdefghijkl"[: 2 * seed + 2]
    stages = [
        (rng.choice([1, 3, 64]), {name: rng.random() ** 6 for name in rng.sample(names, rng.randint(1, len(names)))})
        for _ in range(1000)
    ]
    counts = Schedule({name: source(name, 99) for name in names}, stages).counts
    for name in names:
        exact = sum(count * weights.get(name, 0) / sum(weights.values()) for count, weights in stages)
        assert abs(counts[name] - exact) < 3


def test_a_run_that_began_without_the_carry_goes_on_without_it():
    stages = [(3, {"a": 1, "b": 1})] * 8
    begun = ResumableLoader(Schedule(SOURCES, stages, carry_rounding=False), 4)
    carried = Schedule(SOURCES, stages)
    assert carried.counts != begun.dataset.counts
    state = begun.state_dict()
    for batch in begun:
        resumed = ResumableLoader(carried, 4)
        resumed.load_state_dict(state)
        assert next(iter(resumed)).equal(batch)
        state = resumed.state_dict()
    with pytest.raises(DataError, match="it has carry_rounding True"):
        begun.load_state_dict(ResumableLoader(carried, 4).state_dict())
