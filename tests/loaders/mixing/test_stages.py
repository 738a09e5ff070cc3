"""Stages in tokens, stages that take each source once, and stages that change the shape of a batch."""

import functools
import json
import random
from collections import Counter, defaultdict
from dataclasses import replace
from itertools import chain, combinations, islice

import numpy as np
import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.utils.data import ConcatDataset, Subset

from shardmill import DataError, UsageError
from shardmill.base.errors import DamagedData
from shardmill.loaders import (
    Packed,
    Records,
    RecordWriter,
    ResumableLoader,
    ResumableSampler,
    Schedule,
    SftExamples,
    Stage,
    TokenDocuments,
    TokenWindows,
)
from tests.formats.flips import damaged, file_of
from tests.loaders.growing import plain, through_json
from tests.loaders.mixing.test_schedule import by_source, source

pytestmark = pytest.mark.xdist_group("growing")
SOURCES = {"a": source("a", 30), "b": source("b", 7)}


def samples_of(loader):
    return [batch.tolist() for batch in loader]


class Uneven:
    """Its items are their lengths, with a sign that tells the source."""

    def __init__(self, mean, sign):
        self.lengths, self.sign = np.random.default_rng(mean).geometric(1 / mean, 20_000), sign

    def __len__(self):
        return len(self.lengths)

    def __getitem__(self, index):
        return self.sign * self.lengths[index]


class TestTokens:
    def test_counts_and_weights_are_tokens_however_long_the_samples(self):
        sources = {"books": Uneven(2000, 1), "posts": Uneven(20, -1)}
        stages = [(2e6, {"books": 1, "posts": 1}), (3e7, {"books": 0.99, "posts": 0.01})]
        schedule = Schedule(sources, stages, unit="tokens")
        lengths = schedule.take(np.arange(len(schedule))).numpy()
        first = round(1e6 / sources["books"].lengths.mean() + 1e6 / sources["posts"].lengths.mean())
        tokens = [[abs(part[np.sign(part) == sign].sum()) for sign in (1, -1)] for part in np.split(lengths, [first])]
        assert tokens == [pytest.approx([1e6, 1e6], rel=0.1), pytest.approx([2.97e7, 3e5], rel=0.02)]
        assert [line.split()[2] for line in str(schedule).splitlines()[1:5]] == ["50.0%", "50.0%", "99.0%", "1.0%"]

    def test_whole_passes_of_each_kind_of_source_have_exactly_their_tokens(self, versions):
        documents, examples = TokenDocuments(versions[2] / "tokens"), SftExamples(versions[2] / "sft")
        short = Subset(documents, np.argsort(documents.lengths)[:9])
        for dataset, length in (
            (documents, len),
            (short, len),
            (ConcatDataset([short, TokenDocuments(versions[2] / "tokens", "repeated")]), len),
            (examples, lambda example: len(example["input_ids"])),
            (Packed(documents, 50), lambda pack: len(pack["input_ids"])),
            (Records(versions[2] / "records"), lambda record: record["length"]),
            (Subset(TokenWindows(versions[2] / "tokens", 8), range(5)), lambda window: len(window) - 1),
        ):
            tokens = sum(length(dataset[index]) for index in range(len(dataset)))
            assert len(Schedule({"only": dataset}, [(3 * tokens, {"only": 1})], unit="tokens")) == 3 * len(dataset)

    def test_the_shares_follow_a_source_whose_new_rows_are_longer(self, versions):
        def loader(version):
            sources = {
                "grows": TokenDocuments(version / "tokens"),
                "stays": TokenDocuments(versions[0] / "tokens", "even"),
            }
            return ResumableLoader(Schedule(sources, [(60_000, {"grows": 1, "stays": 1})], unit="tokens"), 1)

        old, new, tokens = loader(versions[0]), loader(versions[2]), Counter()
        assert new.dataset.sources["grows"].tokens_per_item > 2 * old.dataset.sources["grows"].tokens_per_item
        old.skip(5)
        new.load_state_dict(old.state_dict())
        assert plain(list(islice(new, 25))) == plain(list(islice(old, 25)))
        for [document] in new:
            tokens[new.sources[0]] += len(document)
        assert list(tokens.values()) == pytest.approx([30_000, 30_000], rel=0.03)
        assert [line.split()[2] for line in str(new.dataset).splitlines()[1:]] == ["50.0%"] * 4

    def test_a_stage_is_ended_at_the_saved_position_as_the_error_says(self):
        sources = {"books": Uneven(2000, 1), "posts": Uneven(20, -1)}
        (old := ResumableLoader(Schedule(sources, [(1e7, {"books": 9, "posts": 1})], unit="tokens"), 4)).skip(30)

        def resumed(*stages, unit="tokens", **changes):
            (loader := ResumableLoader(Schedule(sources | changes, stages, unit=unit), 4)).load_state_dict(
                old.state_dict()
            )
            return loader

        with pytest.raises(DataError, match="had a share of 0.9, and has 1 now.*until=120"):
            resumed((1e7, {"books": 1}))
        with pytest.raises(DataError, match="it has unit 'tokens'"):
            resumed((1e7, {"books": 9, "posts": 1}), unit="samples")
        with pytest.raises(DataError, match="another mean length"):
            resumed((1e7, {"books": 9, "posts": 1}), posts=Uneven(30, -1))
        rest = torch.cat(list(resumed(Stage(1e7, {"books": 9, "posts": 1}, until=120), (1e5, {"books": 1}))))
        assert (len(rest), rest.min() > 0) == (48, True)

    def test_a_subclass_counts_by_its_own_lengths(self, tokens):
        class Truncated(TokenDocuments):
            lengths = np.minimum(TokenDocuments(tokens).lengths, 9)

            def __getitem__(self, index):
                return super().__getitem__(index)[:9]

        assert len(Schedule({"cut": Truncated(tokens)}, [(Truncated.lengths.sum(), {"cut": 1})], unit="tokens")) == 300

    def test_a_source_of_unknown_length_is_refused(self):
        with pytest.raises(UsageError, match="how long the samples of 'a' are"):
            Schedule(SOURCES, [(99, {"a": 1})], unit="tokens")

    def test_damaged_lengths_are_not_taken_for_unknown_ones(self, tmp_path):
        with RecordWriter(tmp_path / "records") as writer:
            writer.add_items([{"length": 3}])
        with damaged(file_of(tmp_path / "records", "length")), pytest.raises(DamagedData):
            Schedule({"a": Records(tmp_path / "records")}, [(99, {"a": 1})], unit="tokens")


class TestOnce:
    @pytest.mark.parametrize("stage", [Stage("once"), ("once", ["b", "a"]), ("once", {"a": 1, "b": 1})])
    @pytest.mark.parametrize("before", [None, 1, 12, 37, 50])
    def test_it_has_each_sample_once_wherever_the_sources_stand(self, stage, before):
        stages = [(before, {"a": 30, "b": 7})] * bool(before) + [stage, stage, (90, {"a": 1, "b": 1})]
        schedule, start = Schedule(SOURCES, stages), before or 0
        samples = schedule.take(np.arange(len(schedule))).tolist()
        for first in (start, start + 37):
            assert sorted(samples[first : first + 37]) == [*SOURCES["a"], *SOURCES["b"]]
        for name, own in by_source(samples).items():
            passes = [own[at : at + len(SOURCES[name])] for at in range(0, len(own), len(SOURCES[name]))]
            assert all(len(set(one)) == len(one) for one in passes)

    def test_it_has_each_row_of_a_source_that_has_grown_in_the_middle_of_a_pass(self, versions):
        old, new = (
            ResumableLoader(Schedule({"a": Records(version / "records")}, [(10, {"a": 1}), Stage("once")]), 1)
            for version in versions[:2]
        )
        old.skip(4)
        new.load_state_dict(old.state_dict())
        numbers = [record["n"] for [record] in new]
        assert numbers[:6] == [record["n"] for [record] in islice(old, 6)]
        assert (sorted(numbers[6:]), new.dataset.counts) == (list(range(37)), {"a": 47})

    def test_it_counts_as_one_epoch(self):
        assert Schedule(SOURCES, [Stage("once")], max_epochs=1).epochs == {"a": 1, "b": 1}
        with pytest.raises(UsageError, match="max_epochs is 1"):
            Schedule(SOURCES, [(1, {"a": 1}), Stage("once")], max_epochs=1)
        with pytest.raises(UsageError, match="their sizes are their weights"):
            Schedule(SOURCES, [("once", {"a": 2, "b": 1})])


class TestShapes:
    def test_a_stage_ends_with_a_whole_batch_and_its_sources_go_on_from_there(self):
        schedule = Schedule(
            SOURCES, [(5, {"a": 1}, 2), (4, {"a": 1}, 2), (11, {"a": 1}), Stage(13, {"a": 1}, batch_size=6)]
        )
        batches = samples_of(loader := ResumableLoader(schedule, 4))
        assert list(map(len, batches)) == [2, 2, 2, 2, 4, 4, 6, 6]
        assert np.concatenate(batches).tolist() == Schedule(SOURCES, [(28, {"a": 1})]).take(range(28)).tolist()
        assert (len(loader), loader.dataset.counts["a"]) == (8, 29)
        assert [line.split()[-1] for line in str(loader.dataset).splitlines()[:5]] == ["batch", "2", "2", "4", "6"]

    def test_a_long_context_stage(self, tokens):
        sources = {"short": TokenWindows(tokens, 8), "long": TokenWindows(tokens, 32)}
        schedule = Schedule(sources, [(90, {"short": 1}), (300, {"long": 1}, 2)], unit="tokens")
        loader, shapes = ResumableLoader(schedule, 4), []
        for step, batch in enumerate(loader):
            assert batch.equal(torch.stack([sources[each.source][each.index] for each in loader.trace(step)]))
            shapes.append((*batch.shape, loader.trained_tokens))
        assert shapes == [(4, 9, 32)] * 2 + [(2, 33, 64)] * 4
        assert [tuple(batch.shape) for batch in ResumableLoader(schedule, 4, evaluate=True)][1:4] == [
            (4, 9),
            (3, 9),
            (2, 33),
        ]
        with pytest.raises(UsageError, match="come from stages that have different sequence lengths"):
            schedule.take([10, 11])
        with pytest.raises(UsageError, match=r"sources of stage 1 have different sequence lengths: \[8, 32\]"):
            Schedule(sources, [(9, {"short": 1, "long": 1})])

    def test_packs_of_another_capacity_begin_a_batch(self, tokens):
        sources = {str(capacity): Packed(TokenDocuments(tokens), capacity) for capacity in (16, 64)}
        loader = ResumableLoader(Schedule(sources, [(6, {"16": 1}), (8, {"64": 1})]), 4)
        assert [set(loader.sources) for _ in loader] == [{"16"}, {"64"}, {"64"}]

    def test_max_epochs_adds_up_the_passes_of_both_lengths(self, tokens):
        sources = {"short": TokenWindows(tokens, 8), "long": TokenWindows(tokens, 32)}
        with pytest.raises(UsageError, match="could serve a row 2 times"):
            Schedule(sources, [(8, {"short": 1}), (8, {"long": 1}, 2)], max_epochs=1)

    def test_more_ranks_may_join_once_the_small_batches_are_done(self):
        schedule = Schedule(SOURCES, [(4, {"a": 1}, 2), (16, {"a": 1})])
        (small := ResumableLoader(schedule, 8)).skip(2)
        large = ResumableLoader(schedule, 8, rank=0, world_size=4)
        with pytest.raises(UsageError, match="A global batch of 2 is too small for 4 ranks"):
            next(iter(large))
        large.load_state_dict(small.state_dict())
        assert samples_of(large) == [batch[:2] for batch in samples_of(small)]

    def test_what_cannot_keep_the_shapes_apart_is_refused(self):
        schedule = Schedule(SOURCES, [(4, {"a": 1}, 2), (16, {"a": 1})])
        with pytest.raises(UsageError, match="need a ResumableLoader"):
            ResumableSampler(schedule, 4)
        with pytest.raises(UsageError, match="Give the schedule itself to the loader"):
            ResumableLoader(Subset(schedule, range(8)), 4, shuffle=False)
        with pytest.raises(UsageError, match="Stage 1 has 3 samples .* one global batch of 4"):
            list(ResumableLoader(Schedule(SOURCES, [(3, {"a": 1}), (16, {"a": 1}, 2)]), 4))


def open_sources(version, are_windows):
    path = version / "tokens"
    if are_windows:
        return {
            "a": TokenWindows(path, 16),
            "b": TokenWindows(path, 16, "even"),
            "long": TokenWindows(path, 20, "repeated"),
        }
    return {"a": TokenDocuments(path), "b": TokenDocuments(path, "even"), "c": TokenDocuments(path, "repeated")}


def some_stage(rng, sources, unit):
    names = ["long"] if "long" in sources and rng.random() < 0.3 else sorted(sources.keys() - {"long"})
    names, batch_size = rng.sample(names, rng.randint(1, len(names))), rng.choice([None, None, 4, 5])
    if rng.random() < 0.25:
        return Stage("once", names, batch_size)
    count = rng.randint(8, 40) * (100 if unit == "tokens" else 1)
    return Stage(count, {name: rng.choice([1, 2.5]) for name in names}, batch_size)


def stages_begun(state):
    return len(json.loads(state["version"][1])["past"]["stages"])


def with_another_future(stages, state, rng):
    """The stages that have begun. The last of them goes on as it was, or with another batch size, or it ends."""
    begun = stages[: stages_begun(state)]
    changes = rng.choice([{}, {"until": state["position"]}, {"batch_size": 6}])
    return begun[:-1] + [replace(last, **changes) for last in begun[-1:]]


@functools.lru_cache(32)
def items_in(source):
    return Counter(tuple(plain(item)) for item in source)


class Ledger:
    """The items that a source's current pass still owes. A pass is over the source as it is when the pass begins.

    A stage that takes the source once may have begun a pass earlier, so the versions of that time are possible too. At
    its start, such a stage gives up a pass over an old version for one that has all the rows.
    """

    def __init__(self):
        self.versions_of_once, self._possible = [], [Counter()]

    def take(self, items, source, may_give_up):
        """One batch's items, which may end a pass and begin the next."""
        passes = list(map(items_in, (source, *self.versions_of_once)))
        items, before = Counter(map(tuple, items)), self._possible
        self._possible = [after for owed in before for after in self._after(owed, items, passes)]
        for owed in before if may_give_up else ():
            for last in map(Counter, chain.from_iterable(combinations((items & owed).elements(), n) for n in range(8))):
                self._possible += self._after(last, items, passes[:1])
        self._possible = list({frozenset(owed.items()): owed for owed in self._possible}.values())
        assert self._possible, "an item came again, or from another version, before a pass had ended"

    def _after(self, owed, items, passes):
        if items <= owed:
            yield owed - items
        elif owed <= items:
            for whole in passes:
                yield from self._after(whole, items - owed, passes)


@pytest.mark.parametrize("seed", range(12))
def test_stopping_anywhere_with_appends_other_stages_and_another_mesh_repeats_and_loses_nothing(
    versions, as_rank, seed
):
    rng, stages, state, version = random.Random(seed), [], None, 0
    are_windows, unit = rng.random() < 0.4, rng.choice(["samples", "tokens"])
    order = rng.choice([{}, {}, {"block_size": 3, "block_window": 2}])
    ledgers, steps, begun, position = defaultdict(Ledger), [], 0, 0
    for _ in range(6):
        sources = open_sources(versions[version], are_windows)
        stages = with_another_future(stages, state, rng) if state else []
        stages += [some_stage(rng, sources, unit) for _ in range(rng.randint(1, 3))]
        schedule, (dp, tp), batch_size = (
            Schedule(sources, stages, seed, unit=unit),
            rng.choice([(1, 1), (2, 2), (3, 1)]),
            rng.randint(4, 7),
        )
        loaders = []
        for rank in range(dp * tp):
            as_rank(rank, dp * tp)
            group = init_device_mesh("cpu", (dp, tp), mesh_dim_names=("dp", "tp"))["dp"]
            loaders.append(ResumableLoader(schedule, batch_size, group=group, collate_fn=plain, **order))
            if state:
                loaders[-1].load_state_dict(state)
        first, count = loaders[0], rng.choice([rng.randint(0, 15), rng.randint(0, 15), 999])
        for shares in zip(*(islice(loader, count) for loader in loaders), strict=True):
            assert all(share == shares[rank - rank % tp] for rank, share in enumerate(shares))
            items, trace = [item for share in shares[::tp] for item in share], first.trace(first.step - 1)
            assert len({len(item) for item in items}) == 1 or not are_windows
            steps.append([(sample.source, sample.index) for sample in trace])
            position, laid_out = position + len(items), zip(stages, first.dataset.layout.stages, strict=True)
            once = [
                stage for stage, own in laid_out if stage.count == "once" and 0 < position - own.start <= len(items)
            ]
            for name in sources:
                own = [item for item, sample in zip(items, trace, strict=True) if sample.source == name]
                ledgers[name].take(own, sources[name], version and any(name in each.weights for each in once))
        assert all(loader.state_dict() == first.state_dict() for loader in loaders)
        assert [[(sample.source, sample.index) for sample in first.trace(step)] for step in range(first.step)] == steps
        state, version = through_json(first.state_dict()), min(version + rng.choice([0, 1]), 2)
        for stage in stages[begun : (begun := stages_begun(state))]:
            for name in stage.weights if stage.count == "once" else ():
                ledgers[name].versions_of_once.append(sources[name])
