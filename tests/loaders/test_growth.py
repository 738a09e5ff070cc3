"""A state that was saved before an append finishes its epoch on the old rows, and the next epoch has them all."""

import json
import shutil
from itertools import islice

import numpy as np
import pytest
import torch.distributed.checkpoint as dcp
from torch.utils.data import ConcatDataset, Subset

import shardmill
from shardmill import DataError
from shardmill.loaders import (
    AspectBuckets,
    LengthBuckets,
    Mixture,
    Packed,
    RandomWindows,
    Records,
    ResumableLoader,
    Schedule,
    SftExamples,
    TarImages,
    TarSamples,
    TokenDocuments,
    TokenWindows,
)
from tests.formats.test_stored_versions import STORED, loaders, stored_schedule
from tests.helpers import HERE, number_of, write_bank, write_rows, write_samples, write_texts
from tests.loaders.growing import plain, through_json

pytestmark = [pytest.mark.filterwarnings("ignore:torch.distributed is disabled"), pytest.mark.xdist_group("growing")]


def images(version, **options):
    return TarImages(version / "index", number_of, **options)


def first_half(dataset):
    return Subset(dataset, range(len(dataset) // 2))


DATASETS = {
    "windows": lambda version: TokenWindows(version / "tokens", 8),
    "windows of documents": lambda version: TokenWindows(version / "tokens", 8, documents=True),
    "random windows": lambda version: RandomWindows(version / "tokens", 8, 20),
    "documents": lambda version: TokenDocuments(version / "tokens"),
    "windows of a selection": lambda version: TokenWindows(version / "tokens", 4, "even"),
    "windows over repeats": lambda version: TokenWindows(version / "tokens", 8, "repeated", documents=True),
    "documents with repeats": lambda version: TokenDocuments(version / "tokens", "repeated"),
    "repeats that come later": lambda version: TokenWindows(version / "tokens", 8, "repeated later"),
    "examples": lambda version: SftExamples(version / "sft"),
    "packs": lambda version: Packed(TokenDocuments(version / "tokens"), 30),
    "packs with repeats": lambda version: Packed(TokenDocuments(version / "tokens", "repeated"), 30),
    "packs in chunks": lambda version: Packed(TokenDocuments(version / "tokens", "even"), 12, in_stretches=True),
    "packs of examples": lambda version: Packed(SftExamples(version / "sft"), 40, too_long="drop"),
    "records": lambda version: Records(version / "records"),
    "samples": lambda version: TarSamples(version / "index"),
    "samples with vectors": lambda version: TarSamples(version / "index", banks=["behind"], missing="drop"),
    "images": images,
    "images with a field": lambda version: images(version, fields=["txt"], missing="drop"),
    "images and their bank": lambda version: images(version, banks=["in step"]),
    "a bank ahead of the tars": lambda version: images(version, banks=["ahead"], missing="drop"),
    "a bank that fills in": lambda version: images(version, banks=["in step", "behind"], missing="drop"),
    "images with repeats": lambda version: images(version, split="wide twice", banks=["in step"]),
    "subset": lambda version: first_half(TokenDocuments(version / "tokens")),
    "every other": lambda version: Subset(own := Records(version / "records"), range(0, len(own), 2)),
    "concatenation": lambda version: ConcatDataset(
        [TokenWindows(version / "tokens", 8, each) for each in ("even", "train")]
    ),
}
IN_BUCKETS = {
    "examples": lambda dataset: LengthBuckets(dataset.lengths + 0.5, 2, bucket_size=4),
    "documents with repeats": lambda dataset: LengthBuckets(dataset.lengths + 1, 3),
    "concatenation": lambda dataset: LengthBuckets([int(window[0]) for window in dataset], 2),
    "packs": lambda dataset: LengthBuckets(dataset.lengths, 2),
    "images with repeats": lambda dataset: LengthBuckets(dataset.attribute("width"), 2),
    "images": lambda dataset: AspectBuckets(dataset, 2, pixels=24 * 24, multiple_of=8),
}


def batches_of(loader, count=None):
    """Images come with the vectors that the user's own dataset has for them, in place of their numbers."""
    targets = getattr(loader.dataset, "targets", {}).values()
    for items in islice(loader, count):
        if targets and isinstance(items[0], tuple):
            items = [(image, [own[number] for own in targets]) for image, number in items]
        yield plain(items)


def loader_on(dataset, batches=2, **options):
    return ResumableLoader(dataset, batches, seed=3, collate_fn=list, **options)


def assert_epochs_end_on_their_rows(loader_of, versions):
    """It stops twice in one epoch, then in the next, and then between two."""
    old, latest = loader_of(versions[0]), loader_of(versions[2])
    old.skip(len(old))
    expected = list(batches_of(old))
    latest.skip(2 * len(latest))
    expected += [*batches_of(latest), *batches_of(latest)]

    (loader := loader_of(versions[0])).skip(len(old))
    seen, traces = [], []
    for version, counts in ((0, [1]), (1, [1]), (2, [None, 1]), (2, [None]), (2, [None])):
        state, loader = through_json(loader.state_dict()), loader_of(versions[version])
        loader.load_state_dict(state)
        for count in counts:
            for batch in batches_of(loader, count):
                seen.append(batch)
                traces.append([row.row for sample in loader.trace(loader.step - 1) for row in sample.rows])
    assert seen == expected
    assert [[row.row for sample in loader.trace(step) for row in sample.rows] for step in range(len(seen))] == traces
    assert (loader.epoch, len(loader)) == (4, len(latest))


@pytest.mark.parametrize("name", DATASETS)
def test_an_epoch_ends_on_the_rows_that_it_began_with(versions, name):
    assert_epochs_end_on_their_rows(lambda version: loader_on(DATASETS[name](version)), versions)


@pytest.mark.parametrize("options", [{"block_size": 4, "block_window": 2}, {"evaluate": True}, {"num_workers": 1}])
def test_likewise_in_other_orders_and_with_workers(versions, options):
    assert_epochs_end_on_their_rows(
        lambda version: loader_on(DATASETS["windows over repeats"](version), 8, **options), versions
    )


@pytest.mark.parametrize("name", IN_BUCKETS)
def test_likewise_in_buckets(versions, name):
    def loader_of(version):
        return loader_on(dataset := DATASETS[name](version), IN_BUCKETS[name](dataset))

    assert_epochs_end_on_their_rows(loader_of, versions)


def test_a_state_from_between_two_epochs_begins_the_next_with_all_rows(versions):
    old, new = (loader_on(Records(version / "records"), 1) for version in versions[:2])
    list(old)
    new.load_state_dict(old.state_dict())
    assert sorted(record["n"] for [record] in new) == list(range(37))
    assert [sample.index for step in range(23) for sample in new.trace(step)] == [
        sample.index for step in range(23) for sample in old.trace(step)
    ]


MIXES = {
    "schedule": lambda dataset: Schedule({"only": dataset}, [(1000, {"only": 1})]),
    "mixture": lambda dataset: Mixture([dataset], [1], 1000),
}


@pytest.mark.parametrize("mix", MIXES)
@pytest.mark.parametrize("name", DATASETS)
def test_a_source_ends_its_pass_on_the_rows_that_it_began_with(versions, name, mix):
    old, new = (DATASETS[name](version) for version in versions[::2])
    before, after, whole = (loader_on(MIXES[mix](dataset), 1) for dataset in (old, new, new))
    before.skip(len(old) + 2)
    after.load_state_dict(through_json(before.state_dict()))
    assert list(batches_of(after, len(old) - 2)) == list(batches_of(before, len(old) - 2))
    whole.skip(2 * len(new))
    assert list(batches_of(after, len(new) + 2)) == list(batches_of(whole, len(new) + 2))


@pytest.mark.parametrize("wrap", [lambda dataset: dataset, *MIXES.values()])
@pytest.mark.parametrize("name", DATASETS)
def test_data_that_has_shrunk_is_refused(versions, name, wrap):
    (later := loader_on(wrap(DATASETS[name](versions[1])))).skip(1)
    with pytest.raises(DataError, match="another"):
        loader_on(wrap(DATASETS[name](versions[0]))).load_state_dict(later.state_dict())


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (DATASETS["windows"], lambda version: TokenWindows(version / "tokens", 8, stride=8)),
        (DATASETS["windows"], DATASETS["windows of documents"]),
        (DATASETS["windows"], DATASETS["windows over repeats"]),
        (DATASETS["documents"], DATASETS["documents with repeats"]),
        (DATASETS["packs"], lambda version: Packed(TokenDocuments(version / "tokens"), 31)),
        (DATASETS["images and their bank"], DATASETS["a bank ahead of the tars"]),
        (DATASETS["images"], lambda version: images(version, upright=False)),
    ],
)
def test_growth_does_not_hide_another_change(versions, old, new):
    (before := loader_on(old(versions[0]))).skip(1)
    with pytest.raises(DataError, match="The state is for another"):
        loader_on(new(versions[1])).load_state_dict(before.state_dict())


def with_own_items(kind):
    return type("Own", (kind,), {"__getitem__": lambda *_: 0})


@pytest.mark.parametrize(
    "dataset",
    [
        lambda version: Subset(DATASETS["packs"](version), range(4)),
        lambda version: Subset(DATASETS["concatenation"](version), range(30)),
        lambda version: Subset(DATASETS["a bank that fills in"](version), range(4)),
        lambda version: with_own_items(TokenDocuments)(version / "tokens", "repeated"),
        lambda version: with_own_items(Packed)(TokenDocuments(version / "tokens"), 30),
        lambda version: with_own_items(ConcatDataset)(DATASETS["concatenation"](version).datasets),
        lambda version: with_own_items(TarImages)(version / "index", banks=["ahead"], missing="drop"),
    ],
)
def test_growth_is_refused_where_the_user_may_hold_on_to_indices_that_have_moved(versions, dataset):
    (before := loader_on(dataset(versions[0]))).skip(1)
    with pytest.raises(DataError, match="The data has grown .* the indices of (Own|the Subset) now"):
        loader_on(dataset(versions[1])).load_state_dict(before.state_dict())


@pytest.mark.parametrize("split", ["train", "chosen", "repeated"])
def test_rows_that_begin_otherwise_are_refused(tokenize, tmp_path, split):
    def loader(name, *parts):
        for number, texts in enumerate(parts):
            rows = write_rows(tmp_path / f"{name}{number}.jsonl", [{"text": text, "n": len(text)} for text in texts])
            path = tokenize(rows, name, keep="n", append=True).path
            shardmill.select(path, name="chosen", where="n < 5", **HERE)
            shardmill.select(path, name="repeated", repeats="n - 2", **HERE)
        return loader_on(TokenDocuments(path, split), 1)

    (first := loader("first", ["rye", "oats", "wheat"])).skip(1)
    loader("same", ["rye", "oats", "wheat"], ["hops"]).load_state_dict(first.state_dict())
    with pytest.raises(DataError, match="it has content"):
        loader("other", ["rye", "malt", "wheat"], ["hops"]).load_state_dict(first.state_dict())


@pytest.mark.parametrize(
    "rule", [{"where": "n < 9 or n = 21"}, {"where": "n < 10"}, {"where": "n < 9", "repeats": "3"}]
)
def test_a_selection_with_another_choice_of_the_old_rows_is_refused(versions, tmp_path, rule):
    path = shutil.copytree(versions[0] / "tokens", tmp_path / "tokens")
    shardmill.select(path, name="first", where="n < 9", **HERE)
    (before := loader_on(TokenDocuments(path, "first"))).skip(1)
    shardmill.select(path, name="first", overwrite=True, **rule, **HERE)
    with pytest.raises(DataError, match="it has content"):
        loader_on(TokenDocuments(path, "first")).load_state_dict(before.state_dict())


def test_the_length_is_that_of_the_current_epoch_and_an_outdated_one_is_pointed_out(versions):
    old, new = (loader_on(Records(version / "records"), 1) for version in versions[:2])
    next(iter(old))
    new.load_state_dict(old.state_dict())
    assert (len(new), new.steps_left, new.steps_in(1), sum(1 for _ in new)) == (23, 22, 37, 22)
    with pytest.warns(UserWarning, match=r"len\(loader\) is 37 in this epoch"):
        next(iter(new))


def test_a_bank_that_had_not_been_linked_to_the_latest_tar(tmp_path):
    index, bank = tmp_path / "index", write_bank(tmp_path / "bank.pt", [5, 0, 4, 1, 3, 2])
    shardmill.index(write_samples(tmp_path / "a.tar", range(3)), out=index, **HERE)
    shardmill.bank(index, bank, name="teacher", **HERE)
    shardmill.index(write_samples(tmp_path / "b.tar", range(3, 6)), out=index, append=True, **HERE)
    before = loader_on(TarImages(index, number_of, ["teacher"], "drop"), 1)
    next(iter(before))
    state, rest = before.state_dict(), list(batches_of(before))
    shardmill.bank(index, bank, name="teacher", **HERE)
    (after := loader_on(TarImages(index, number_of, ["teacher"], "drop"), 1)).load_state_dict(state)
    assert list(batches_of(after)) == rest
    assert sorted(image for [[image, _]] in batches_of(after)) == list(range(6))


@pytest.mark.parametrize("steps", [0, 1])
@pytest.mark.parametrize("name", ["packs", "images with a field"])
def test_a_distributed_checkpoint_loads_though_the_signature_has_gained_a_key(versions, tmp_path, name, steps):
    before, after = (loader_on(DATASETS[name](version)) for version in versions[::2])
    assert after.dataset.signature.keys() > before.dataset.signature.keys()
    list(islice(before, steps))
    dcp.save({"loader": before}, checkpoint_id=tmp_path)
    for loader in (before, after):
        next(iter(loader))
        dcp.load({"loader": loader}, checkpoint_id=tmp_path)
    assert list(batches_of(after)) == list(batches_of(before if steps else loader_on(after.dataset)))


def append_tokens(path):
    source, tokenizer = (
        write_texts(path.parent / "more.jsonl", list("abcdefgh")),
        shardmill.info(path).tokenizer["folder"],
    )
    shardmill.tokenize(source, tokenizer=tokenizer, out=path, val_ratio=0.3, append=True, **HERE)


@pytest.mark.parametrize("version", ["v1", "v2"])
def test_states_of_earlier_releases_outlast_an_append(version, tmp_path):
    copy = shutil.copytree(STORED / version, tmp_path / "copy")
    append_tokens(copy / "tokens")
    shardmill.index(write_samples(tmp_path / "more.tar", [7, 8]), out=copy / "tars", append=True, **HERE)
    saved, old, new = json.loads((copy / "loader-states.json").read_text()), loaders(STORED / version), loaders(copy)
    for name in ("documents", "windows", "random windows", "samples", "images"):
        for loader in (old[name], new[name]):
            loader.load_state_dict(saved[name]["state"])
        assert list(new[name]) == list(old[name])
        assert len(list(new[name])) == len(new[name].dataset)
    assert len(new["documents"].dataset) > len(old["documents"].dataset)


def test_a_schedule_of_version_2_outlasts_an_append(tmp_path):
    old, saved = stored_schedule()
    append_tokens(path := shutil.copytree(STORED / "v2/tokens", tmp_path / "tokens"))
    sources = old.dataset.sources | {"a": TokenWindows(path, 2)}
    new = ResumableLoader(Schedule(sources, [(4, {"a": 1}), (9, {"a": 1, "b": 2}), (99, {"a": 1})], seed=3), 2)
    new.load_state_dict(saved["state"])
    assert next(iter(new)).tolist() == saved["rest"][0]
    assert {tuple(window) for window in np.concatenate(list(new)).tolist()} >= {
        tuple(each.tolist()) for each in sources["a"]
    }
