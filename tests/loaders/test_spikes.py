"""`trace` and `skip`."""

import json
import random
from itertools import chain, islice, repeat

import numpy as np
import pytest
from torch.utils.data import ConcatDataset, Subset

import shardmill
from shardmill import UsageError
from shardmill.loaders import (
    LengthBuckets,
    Mixture,
    Packed,
    RandomWindows,
    ResumableLoader,
    Schedule,
    SftExamples,
    TarImages,
    TokenDocuments,
    TokenWindows,
)
from tests.helpers import HERE, expected_ids, number_of, write_samples, write_texts


def endless(loader):
    return chain.from_iterable(repeat(loader))


@pytest.mark.parametrize("seed", range(12))
def test_every_step_is_traced_through_skips_epochs_and_other_batch_sizes(seed):
    rng, state, handed_out = random.Random(seed), None, []
    dataset = Schedule({"a": range(23)}, [(9999, {"a": 1})]) if seed % 3 == 1 else range(23)
    for _ in range(4):
        size = LengthBuckets(np.arange(23), 3, bucket_size=6) if seed % 3 == 2 else rng.randint(2, 7)
        loader = ResumableLoader(dataset, size, seed)
        if state:
            loader.load_state_dict(state)
        for batch in islice(endless(loader), rng.randint(0, 20)):
            handed_out.append(batch.tolist())
            if rng.random() < 0.3:
                loader.skip(rng.randint(0, 12))
        state = json.loads(json.dumps(loader.state_dict()))
    assert loader.step == len(handed_out)
    traced = [[sample.index for sample in loader.trace(step)] for step in range(len(handed_out) + 15)]
    assert traced == handed_out + [batch.tolist() for batch in islice(endless(loader), 15)]


@pytest.mark.parametrize("workers", [0, 1])
def test_a_skip_passes_over_just_those_batches_also_where_workers_have_fetched_them(workers):
    plain = [batch.tolist() for batch in islice(endless(ResumableLoader(range(40), 4)), 30)]
    options = {"multiprocessing_context": "fork", "persistent_workers": True} if workers else {}
    loader, seen = ResumableLoader(range(40), 4, num_workers=workers, **options), []
    for batch in islice(endless(loader), 12):
        seen.append(batch.tolist())
        loader.skip({2: 3, 6: 13}.get(loader.step, 0))
    assert seen == plain[:2] + plain[5:9] + plain[22:28]
    with pytest.raises(UsageError, match="backwards"):
        loader.skip(-1)


def test_a_step_beyond_a_schedule_is_refused():
    with pytest.raises(UsageError, match="The run ends before step 2"):
        ResumableLoader(Schedule({"a": range(5)}, [(9, {"a": 1})]), 4).trace(2)


def test_the_files_and_lines_hold_the_tokens_of_the_batch(tokenize, texts, tiny, tmp_path, small_units):
    files = {str(write_texts(tmp_path / f"{n}.jsonl", [" ", *texts[n::2]])): [" ", *texts[n::2]] for n in range(2)}
    path = tokenize(list(map(tmp_path.joinpath, files)), val_ratio=0.2).path
    shardmill.select(path, name="half", fraction=0.5, **HERE)
    windows, documents = TokenWindows(path, 99, "half"), TokenDocuments(path, "val")
    for dataset in (
        Schedule(
            {
                "x": windows,
                "y": Mixture([Subset(windows, [3, 1]), ConcatDataset([windows] * 2)], [1, 1], 9, allow_shuffle=True),
            },
            [(8, {"x": 1, "y": 2})],
        ),
        RandomWindows(path, 99, 4, documents=True),
        Packed(documents, 200),
        documents,
    ):
        loader = ResumableLoader(dataset, 4, collate_fn=list)
        for step, batch in enumerate(islice(loader, 2)):
            for item, sample in zip(batch, loader.trace(step), strict=True):
                ids = (item["input_ids"] if isinstance(item, dict) else item).tolist()
                rows = expected_ids(tiny, [files[row.file][row.line - 1] for row in sample.rows])
                assert str(ids)[1:-1] in str(list(chain(*rows)))
                assert sum(map(len, rows[1:-1])) < len(ids)
                assert rows == [TokenDocuments(path, row.split)[row.row].tolist() for row in sample.rows]
        assert not isinstance(dataset, Schedule) or {sample.source for sample in loader.trace(0)} == {"x", "y/0", "y/1"}


def test_examples_and_images_are_traced_too(examples, tmp_path):
    packs = Packed(SftExamples(examples), 300)
    [sample] = ResumableLoader(packs, 1).trace(3)
    assert [row.line - 1 for row in sample.rows] == packs.members(sample.index).tolist()
    tars = [write_samples(tmp_path / f"{n}.tar", [2 * n, 2 * n + 1]) for n in range(2)]
    loader = ResumableLoader(TarImages(shardmill.index(tars, out=tmp_path / "index", **HERE).path, number_of), 4)
    numbers, trace = next(iter(loader))[0].tolist(), loader.trace(0)
    assert [(s.rows[0].key, s.rows[0].file) for s in trace] == [(f"{n:03d}", str(tars[n // 2])) for n in numbers]
    assert f"train row 3, from {tars[1]}, key '003'" in str(trace)
