import os
import subprocess
import sys
from itertools import chain, islice, repeat

import pytest
import torch
import transformers
from torch.utils.data import Subset

from shardmill import DataError, UsageError, trainers
from shardmill.loaders import Packed, ResumableLoader, Schedule, SftExamples, TokenWindows
from tests.cluster.servers import free_port
from tests.helpers import ROOT, reference, trainers_can_run
from tests.loaders.training import arguments, losses, new_model, schedule_of

pytestmark = pytest.mark.skipif(not trainers_can_run(), reason="the trainers refuse this transformers")


def unpacked_losses(dataset, steps):
    """Plain SGD on each step's sequences, one by one."""
    model, found = new_model(), []
    optimizer = torch.optim.SGD(model.parameters(), 0.02)
    for items in islice(chain.from_iterable(repeat(ResumableLoader(dataset, 4, seed=42, collate_fn=list))), steps):
        total = trained = 0
        for item in items:
            cuts = item["cu_seqlens"][1:-1].tolist()
            for ids, labels in zip(*(item[name].tensor_split(cuts) for name in ("input_ids", "labels")), strict=True):
                total += torch.nn.functional.cross_entropy(model(ids[None]).logits[0, :-1], labels[1:], reduction="sum")
                trained += (labels[1:] != -100).sum()
        (total / trained).backward()
        optimizer.step(), optimizer.zero_grad()
        found.append((total / trained).item())
    return found


@pytest.mark.parametrize("name", ["Trainer", "SFTTrainer"])
def test_packs_train_at_the_unpacked_loss_and_resume_in_a_later_epoch(examples, tiny, tmp_path, name):
    packs, options, more = Subset(Packed(SftExamples(examples), 200), range(9)), {"use_cache": True}, {}
    if name == "SFTTrainer":
        options["kind"], more["processing_class"] = pytest.importorskip("trl").SFTConfig, reference(str(tiny))

    def trainer():
        settings = arguments(tmp_path, **options)
        return getattr(trainers, name)(
            new_model(), settings, train_dataset=packs, eval_dataset=Subset(packs, [0]), **more
        )

    whole, resumed = trainer(), trainer()
    first_loss = whole.evaluate()["eval_loss"]
    assert first_loss == pytest.approx(unpacked_losses(Subset(packs, [0] * 4), 1)[0], abs=1e-3)
    whole.train()
    assert losses(whole) == pytest.approx(unpacked_losses(packs, 5), abs=2e-3)
    resumed.train(resume_from_checkpoint=str(tmp_path / "checkpoint-3"))
    assert losses(resumed) == losses(whole) and resumed.loader.state_dict() == whole.loader.state_dict()


def test_a_run_on_two_ranks_goes_on_unchanged_on_one_with_a_longer_schedule(examples, tmp_path):
    ranks = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    program = ["-m", "tests.loaders.training", examples, tmp_path, "1", "3"]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    subprocess.run(
        [sys.executable, "-m", "torch.distributed.run", *ranks, *program],
        env=environment,
        cwd=ROOT,
        check=True,
        timeout=240,
    )
    resumed = trainers.Trainer(new_model(), arguments(tmp_path, steps=-1), train_dataset=schedule_of(examples, 24))
    resumed.train(resume_from_checkpoint=True)
    assert losses(resumed) == pytest.approx(unpacked_losses(schedule_of(examples), 6), abs=2e-3)


def test_plain_windows_train_and_steps_can_be_skipped_on_resuming(tokens, tmp_path):
    def trainer(kind=trainers.Trainer, dataset=TokenWindows(tokens, 8)):  # noqa: B008
        return kind(new_model(), arguments(tmp_path), train_dataset=dataset)

    whole, resumed = trainer(), trainer()
    whole.train()
    resumed.train(resume_from_checkpoint=str(tmp_path / "checkpoint-3"), skip_steps=1)
    assert resumed.loader.trace(3) == whole.loader.trace(4) and resumed.loader.step == 5

    trainer(transformers.Trainer, [{"input_ids": [1, 2], "labels": [1, 2]}] * 20).train()
    with pytest.raises(DataError, match="from another trainer"):
        trainer().train(resume_from_checkpoint=str(tmp_path / "checkpoint-3"))


@pytest.mark.parametrize(
    ("is_scheduled", "batch_size", "steps", "skipped", "last_step", "epoch_and_position"),
    [
        (True, 4, -1, 0, 5, (0, 28)),
        (True, 1, -1, 1, 10, (0, 28)),
        (False, 4, -1, 0, 8, (2, 0)),
        (False, 2, 14, 2, 14, (2, 8)),
    ],
)
def test_a_resumed_run_ends_where_its_data_or_its_steps_do(
    tokens, tmp_path, is_scheduled, batch_size, steps, skipped, last_step, epoch_and_position
):
    dataset = Subset(TokenWindows(tokens, 8), range(28))
    dataset = Schedule({"text": dataset}, [(28, {"text": 1})]) if is_scheduled else dataset
    trainers.Trainer(new_model(), arguments(tmp_path, steps=3), train_dataset=dataset).train()  # 12 samples
    settings = arguments(tmp_path, batch_size, steps, num_train_epochs=2)
    (resumed := trainers.Trainer(new_model(), settings, train_dataset=dataset)).train(True, skip_steps=skipped)
    assert resumed.state.global_step == resumed.state.max_steps == last_step
    assert (resumed.loader.epoch, resumed.loader.state_dict()["position"]) == epoch_and_position


def test_what_would_train_on_other_data_is_refused(examples, tmp_path):
    with pytest.raises(UsageError, match="max_steps is 11, and the schedule ends at step 10"):
        trainers.Trainer(new_model(), arguments(tmp_path, steps=11), train_dataset=schedule_of(examples)).train()
    settings = arguments(tmp_path, kind=pytest.importorskip("trl").SFTConfig, packing=True)
    with pytest.raises(UsageError, match="Give it Packed"):
        trainers.SFTTrainer(new_model(), settings, train_dataset=SftExamples(examples))
