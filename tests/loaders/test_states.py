"""What a saved state notices, and states in `torch.distributed.checkpoint`."""

import json
from itertools import islice

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.utils.data import ConcatDataset, Subset

import shardmill
from shardmill import DataError
from shardmill.loaders import (
    LengthBuckets,
    Mixture,
    RandomWindows,
    ResumableLoader,
    Schedule,
    TarImages,
    TarSamples,
    TokenWindows,
)
from tests.formats.test_stored_versions import STORED, loaders, stored_schedule
from tests.helpers import HERE, write_samples
from tests.loaders.checkpointing import new_loader

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
WRAPPERS = {
    "alone": lambda dataset: dataset,
    "subset": lambda dataset: Subset(dataset, range(2)),
    "concatenation": lambda dataset: ConcatDataset([dataset]),
    "mixture": lambda dataset: Mixture([dataset], [1], 9),
    "schedule": lambda dataset: Schedule({"only": dataset}, [(9, {"only": 1})]),
}


def state_after_a_step(dataset, batches=1):
    loader = ResumableLoader(dataset, batches)
    loader.skip(1)
    return json.loads(json.dumps(loader.state_dict()))


def test_two_ranks_made_before_their_group_resume_a_schedule_on_one(on_ranks, tmp_path):
    on_ranks(2, "tests.loaders.checkpointing", tmp_path)
    first, second = (json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2))
    whole = [batch.tolist() for batch in new_loader()]
    assert (first, second) == ([batch[:2] for batch in whole[:5]], [batch[2:] for batch in whole[:5]])
    dcp.load({"loader": (resumed := new_loader())}, checkpoint_id=tmp_path / "checkpoint")
    assert [batch.tolist() for batch in resumed] == whole[5:]


def test_four_ranks_as_two_replicas_resume_as_four(on_ranks, tmp_path):
    def shares(dp, tp):
        on_ranks(4, "tests.loaders.checkpointing", tmp_path, dp, tp)
        return [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(4)]

    whole = [batch.tolist() for batch in new_loader()]
    assert shares(2, 2) == [[batch[at : at + 2] for batch in whole[:5]] for at in (0, 0, 2, 2)]
    assert shares(4, 1) == [[[batch[at]] for batch in whole[5:10]] for at in range(4)]


def test_a_distributed_checkpoint_keeps_the_settings_that_the_new_loader_lacks(tmp_path):
    dcp.save({"loader": ResumableLoader(range(99), 4, block_size=2, block_window=3)}, checkpoint_id=tmp_path)
    with pytest.raises(DataError, match="it has block_window 3"):
        dcp.load({"loader": ResumableLoader(range(99), 4, block_size=2)}, checkpoint_id=tmp_path)


def test_distributed_checkpoints_of_version_2_load(tmp_path):
    saved, resumed = json.loads((STORED / "v2/loader-states-with-steps.json").read_text()), loaders(STORED / "v2")
    dcp.save({name: saved[name]["state"] for name in resumed}, checkpoint_id=tmp_path)
    dcp.load(dict(resumed), checkpoint_id=tmp_path)
    for name, loader in resumed.items():
        assert [*loader, *loader] == saved[name]["rest of this epoch and the next"]


def test_a_run_of_version_1_goes_on_in_its_order_through_a_distributed_checkpoint(tmp_path):
    saved = json.loads((STORED / "v1/loader-states.json").read_text())["mixture"]
    first, second = (loaders(STORED / "v1")["mixture"] for _ in range(2))
    first.load_state_dict(saved["state"])
    dcp.save({"loader": first}, checkpoint_id=tmp_path)
    dcp.load({"loader": second}, checkpoint_id=tmp_path)
    assert [*second, *second] == saved["rest of this epoch and the next"]


def test_a_schedules_distributed_checkpoint_of_version_2_loads_as_the_error_says(tmp_path):
    loader, saved = stored_schedule()
    dcp.save({"loader": saved["state"]}, checkpoint_id=tmp_path / "old")
    with pytest.raises(DataError, match="dcp_to_torch_save"):
        dcp.load({"loader": loader}, checkpoint_id=tmp_path / "old")
    dcp_to_torch_save(tmp_path / "old", tmp_path / "whole.pt")
    loader.load_state_dict(torch.load(tmp_path / "whole.pt", weights_only=True)["loader"])
    assert [batch.tolist() for batch in loader] == saved["rest"]


def test_a_state_is_refused_under_other_lengths():
    state = state_after_a_step(range(40), LengthBuckets(range(40), 4))
    ResumableLoader(range(40), LengthBuckets(np.arange(40.0), 4)).load_state_dict(state)
    with pytest.raises(DataError, match="lengths for its buckets"):
        ResumableLoader(range(40), LengthBuckets(range(40, 0, -1), 4)).load_state_dict(state)


def test_an_old_state_on_fractional_lengths_names_what_restores_its_batches():
    lengths = np.arange(40) / 3
    state = state_after_a_step(range(40), LengthBuckets(np.floor(lengths), 4)) | {"version": 1}
    ResumableLoader(range(40), LengthBuckets(np.floor(lengths), 4)).load_state_dict(state)
    with pytest.raises(DataError, match=r"np.floor\(lengths\)"):
        ResumableLoader(range(40), LengthBuckets(lengths, 4)).load_state_dict(state)


@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.parametrize("kind", [TokenWindows, lambda *given, **more: RandomWindows(*given, 9, **more)])
@pytest.mark.parametrize("documents", [False, True])
def test_a_state_is_refused_under_another_setting_of_documents(tokens, wrapper, kind, documents):
    same, other = (WRAPPERS[wrapper](kind(tokens, 8, documents=each)) for each in (documents, not documents))
    ResumableLoader(same, 1).load_state_dict(state := state_after_a_step(same))
    with pytest.raises(DataError, match="documents"):
        ResumableLoader(other, 1).load_state_dict(state)


@pytest.fixture(scope="module")
def banks(tmp_path_factory):
    """An index whose banks have the same keys. Two have the same vectors too."""
    folder = tmp_path_factory.mktemp("banks")
    index = shardmill.index(write_samples(folder / "a.tar", range(3)), out=folder / "index", **HERE).path
    for name, vectors in {"first": torch.eye(3), "copy": torch.eye(3), "other": torch.eye(3).flip(0)}.items():
        torch.save({"keys": ["000", "001", "002"], "emb": vectors}, folder / f"{name}.pt")
        shardmill.bank(index, folder / f"{name}.pt", name=name, **HERE)
    return index


@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.parametrize("kind", [TarImages, TarSamples])
def test_a_state_is_refused_under_another_banks_vectors(banks, wrapper, kind):
    first, copy, other = (WRAPPERS[wrapper](kind(banks, banks=[name])) for name in ("first", "copy", "other"))
    ResumableLoader(copy, 1).load_state_dict(state := state_after_a_step(first))
    with pytest.raises(DataError, match="vectors"):
        ResumableLoader(other, 1).load_state_dict(state)


def test_an_old_state_on_a_wrapped_schedule_names_what_restores_its_samples():
    def loader(**options):
        schedule = Schedule({"a": range(9), "b": range(9, 18)}, [(3, {"a": 1, "b": 1})] * 4, **options)
        return ResumableLoader(Subset(schedule, range(10)), 2, shuffle=False)

    old = loader(carry_rounding=False)
    list(islice(old, 2))
    state = old.state_dict() | {"version": 1}
    loader(carry_rounding=False).load_state_dict(state)
    with pytest.raises(DataError, match="carry_rounding=False"):
        loader().load_state_dict(state)
