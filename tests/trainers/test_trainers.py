import json
from dataclasses import replace
from itertools import chain, islice, repeat

import numpy as np
import pytest
import torch
import transformers
from torch.utils.data import Subset

import shardmill
from shardmill import DataError, UsageError, trainers
from shardmill.loaders import (
    Mixture,
    Packed,
    PadCollator,
    ResumableLoader,
    Schedule,
    SftExamples,
    TarImages,
    TokenWindows,
)
from tests.helpers import HERE, reference, save_tokenizer, train_bpe, trainers_can_run, write_samples
from tests.loaders.fixtures import CHAT
from tests.trainers.test_models import SHAPE
from tests.trainers.training import arguments, losses, new_model, schedule_of

pytestmark = pytest.mark.skipif(not trainers_can_run(), reason="the trainers refuse this transformers")


def unpacked_losses(dataset, steps, batch_size=4):
    """Plain SGD on each step's sequences, one by one."""
    model, found = new_model(), []
    optimizer = torch.optim.SGD(model.parameters(), 0.02)
    for items in islice(
        chain.from_iterable(repeat(ResumableLoader(dataset, batch_size, seed=42, collate_fn=list))), steps
    ):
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
    assert losses(resumed) == losses(whole)
    assert resumed.loader.state_dict() == whole.loader.state_dict()


def test_a_run_on_two_ranks_goes_on_unchanged_on_one_with_a_longer_schedule(on_ranks, examples, tmp_path):
    on_ranks(2, "tests.trainers.training", examples, tmp_path, "1", "3")
    resumed = trainers.Trainer(new_model(), arguments(tmp_path, steps=-1), train_dataset=schedule_of(examples, 24))
    resumed.train(resume_from_checkpoint=True)
    assert losses(resumed) == pytest.approx(unpacked_losses(schedule_of(examples), 6), abs=2e-3)


def test_two_tensor_parallel_replicas_train_at_the_unpacked_loss_and_resume_as_four(on_ranks, examples, tmp_path):
    new_model().save_pretrained(tmp_path / "model")
    expected = unpacked_losses(schedule_of(examples), 5, batch_size=8)
    for batch_size, steps, *mesh in ((2, 3, '{"tp_size": 2, "fsdp_size": 2}'), (1, 5)):
        on_ranks(4, "tests.trainers.training", examples, tmp_path, batch_size, steps, *mesh)
        found = [json.loads((tmp_path / f"losses of {rank}.json").read_text()) for rank in range(4)]
        assert found == [pytest.approx(expected[:steps], abs=2e-3)] * 4


def test_stages_with_batch_sizes_of_their_own_train_at_the_unpacked_loss(examples, tmp_path):
    def schedule(first_size):
        stages = [(7, {"chats": 1}, first_size), (8, {"chats": 1}), (12, {"chats": 1}, 6)]
        return Schedule({"chats": Packed(SftExamples(examples), 200)}, stages)

    whole, resumed = (trainers.Trainer(new_model(), arguments(tmp_path, steps=-1), None, schedule(2)) for _ in range(2))
    whole.train()
    resumed.train(str(tmp_path / "checkpoint-3"))
    assert losses(resumed) == losses(whole) == pytest.approx(unpacked_losses(schedule(2), 7), abs=2e-3)
    with pytest.raises(UsageError, match="batch size 3, which is no multiple of 2"):
        trainers.Trainer(new_model(), arguments(tmp_path), None, schedule(3)).train()


class TestOtherParallelism:
    """PyTorch has no context parallelism for CPUs, so these tell the trainer its sizes, and stop short of a step."""

    @pytest.fixture
    def trainer_at(self, as_rank, monkeypatch, tmp_path):
        def make(rank, dataset, **sizes):
            settings = arguments(tmp_path)
            with monkeypatch.context() as patch:
                for name, size in sizes.items():
                    patch.setattr(transformers.Trainer, f"get_{name}", lambda _, size=size: size)
                trainer = trainers.Trainer(new_model(), settings, None, dataset)
            trainer._replicas = replace(trainer._replicas, process_index=rank, processes=12)
            as_rank(rank, 12)
            return trainer

        return make

    @pytest.mark.parametrize("rank", [0, 5, 6, 11])
    def test_the_ranks_of_a_replica_get_the_same_rows_of_a_length_that_they_can_share(self, trainer_at, tokens, rank):
        windows = TokenWindows(tokens, 25)
        whole = next(iter(ResumableLoader(windows, 8, seed=42))).view(2, 2, 2, 26)
        micro_batches = list(islice(trainer_at(rank, windows, cp_size=3, tp_size=2).get_train_dataloader(), 2))
        assert torch.stack([each["input_ids"][:, :26] for each in micro_batches]).equal(whole[rank // 6])
        assert micro_batches[0]["input_ids"].shape[1] % 6 == 0

    def test_packs_are_refused_under_context_parallelism(self, trainer_at, examples):
        trainer = trainer_at(0, packs := Packed(SftExamples(examples), 200), cp_size=2)
        with pytest.raises(UsageError, match="Context parallelism drops the attention mask"):
            trainer._check_packs_once(packs)

    def test_the_others_are_refused_by_name(self, trainer_at, tokens, tmp_path):
        with pytest.raises(UsageError, match="cannot feed DeepSpeed's sequence parallelism"):
            trainer_at(0, TokenWindows(tokens, 8), sp_size=2)
        (model := new_model()).config.distributed_config = transformers.distributed.DistributedConfig(pp_size=2)
        with pytest.raises(UsageError, match="cannot feed pipeline parallelism"):
            trainers.Trainer(model, arguments(tmp_path), None, TokenWindows(tokens, 8))


def test_plain_windows_train_and_steps_can_be_skipped_on_resuming(tokens, tmp_path):
    def trainer(kind=trainers.Trainer, dataset=TokenWindows(tokens, 8)):  # noqa: B008
        return kind(new_model(), arguments(tmp_path), train_dataset=dataset)

    whole, resumed = trainer(), trainer()
    whole.train()
    resumed.train(resume_from_checkpoint=str(tmp_path / "checkpoint-3"), skip_steps=1)
    assert resumed.loader.trace(3) == whole.loader.trace(4)
    assert resumed.loader.step == 5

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


@pytest.mark.parametrize(
    ("epochs", "last_step", "epoch_and_position"), [(0.8, 4, (0, 16)), (1.5, 10, (1, 20)), (2, 14, (2, 0))]
)
def test_epochs_count_by_their_own_lengths_after_the_data_has_grown(
    versions, tmp_path, epochs, last_step, epoch_and_position
):
    old, new = (SftExamples(version / "sft") for version in versions[:2])  # of 5 and of 9 steps
    trainers.Trainer(new_model(), arguments(tmp_path, steps=3), train_dataset=old).train()
    settings = arguments(tmp_path, steps=-1, num_train_epochs=epochs)
    (resumed := trainers.Trainer(new_model(), settings, train_dataset=new)).train(True)
    assert (resumed.state.global_step, resumed.state.log_history[3]["epoch"]) == (last_step, 0.8)
    assert (resumed.loader.epoch, resumed.loader.state_dict()["position"]) == epoch_and_position


def test_what_would_train_on_other_data_is_refused(examples, tmp_path):
    with pytest.raises(UsageError, match="max_steps is 11, and the schedule ends at step 10"):
        trainers.Trainer(new_model(), arguments(tmp_path, steps=11), train_dataset=schedule_of(examples)).train()
    settings = arguments(tmp_path, kind=pytest.importorskip("trl").SFTConfig, packing=True)
    with pytest.raises(UsageError, match="Give it Packed"):
        trainers.SFTTrainer(new_model(), settings, train_dataset=SftExamples(examples))


def trainer_of(name, model, out, dataset, steps=1, **more):
    kind = pytest.importorskip("trl").SFTConfig if name == "SFTTrainer" else transformers.TrainingArguments
    return getattr(trainers, name)(model, arguments(out, steps=steps, kind=kind), train_dataset=dataset, **more)


def model_of(family):
    """With the usual small weights, under which a leak hardly moves the loss."""
    shape = {name: value for name, value in SHAPE.items() if name != "initializer_range"}
    return transformers.AutoModelForCausalLM.from_config(getattr(transformers, f"{family}Config")(**shape))


def test_a_model_that_the_trainer_makes_trains_at_the_unpacked_loss(examples, tmp_path):
    packs = Packed(SftExamples(examples), 200)
    (trainer := trainer_of("Trainer", None, tmp_path, packs, model_init=new_model)).train()
    assert losses(trainer) == pytest.approx(unpacked_losses(packs, 1), abs=2e-3)


@pytest.mark.parametrize("name", ["Trainer", "SFTTrainer"])
@pytest.mark.parametrize("family", ["Bloom", "Mpt", "Mamba"])
def test_a_model_that_ignores_the_boundaries_is_refused_before_its_first_step(examples, tmp_path, name, family):
    trainer = trainer_of(name, model_of(family), tmp_path, Packed(SftExamples(examples), 200))
    with pytest.raises(UsageError, match=f"{family}ForCausalLM does not keep packed sequences apart"):
        trainer.train()
    assert trainer.loader.step == 0


def test_such_a_model_is_refused_for_flat_batches_and_in_evaluation(examples, tmp_path):
    unpacked = SftExamples(examples)
    flat = trainer_of("Trainer", model_of("Bloom"), tmp_path, unpacked, data_collator=PadCollator(flat=True))
    evaluating = trainer_of("Trainer", model_of("Bloom"), tmp_path, unpacked, eval_dataset=Packed(unpacked, 200))
    for run in (flat.train, evaluating.train, evaluating.evaluate):
        with pytest.raises(UsageError, match="does not keep packed sequences apart"):
            run()


@pytest.mark.parametrize("packed", [False, True])
def test_such_a_model_trains_unpacked_or_on_request(examples, tmp_path, packed):
    dataset = Packed(SftExamples(examples), 200) if packed else SftExamples(examples)
    assert trainer_of("Trainer", model_of("Bloom"), tmp_path, dataset, check_packs=not packed).train().global_step == 1


def test_a_collator_that_loses_the_boundaries_is_refused(examples):
    def without_positions(packs):
        return PadCollator()([{name: pack[name] for name in ("input_ids", "labels")} for pack in packs])

    with pytest.raises(UsageError, match="does not keep packed sequences apart"):
        trainers.check_packs(model_of("Llama"), Packed(SftExamples(examples), 200), without_positions)


def test_the_check_passes_in_bfloat16_and_changes_nothing(examples):
    model = model_of("GPT2").bfloat16().train()
    model.transformer.drop.eval()
    before = torch.get_rng_state().tolist(), [module.training for module in model.modules()]
    trainers.check_packs(model, Packed(SftExamples(examples), 200))
    assert (torch.get_rng_state().tolist(), [module.training for module in model.modules()]) == before


@pytest.mark.parametrize("name", ["Trainer", "SFTTrainer"])
def test_the_checkpoint_has_the_template_that_built_the_data(chats, tmp_path, name):
    examples = SftExamples(chats["with arguments"])
    trainer_of(name, new_model(), tmp_path, Mixture([Packed(examples, 200)], [1], 4)).train()
    saved = transformers.AutoTokenizer.from_pretrained(tmp_path / "checkpoint-1")
    assert saved.apply_chat_template(CHAT)["input_ids"] == examples[0]["input_ids"].tolist()


def test_a_tokenizer_that_does_not_fit_the_data_is_refused(chats, tiny, tmp_path):
    examples = SftExamples(chats["with arguments"])
    own = examples.tokenizer()
    assert trainer_of("Trainer", new_model(), tmp_path, examples, processing_class=own).processing_class is own
    for tokenizer, difference in (
        (reference(str(tiny)), "another chat template"),
        (SftExamples(chats["plain"]).tokenizer(), "lacks its arguments"),
        (reference(str(save_tokenizer(train_bpe(size=500), tmp_path / "small"))), "another vocabulary"),
    ):
        with pytest.raises(UsageError, match=difference):
            trainer_of("Trainer", new_model(), tmp_path, examples, processing_class=tokenizer)


def test_an_order_that_the_trainer_would_ignore_is_refused(examples, tmp_path):
    with pytest.raises(UsageError, match='{"shuffle": False}'):
        trainers.Trainer(
            new_model(), arguments(tmp_path, train_sampling_strategy="sequential"), None, SftExamples(examples)
        )


class TestImages:
    @pytest.fixture
    def index(self, tmp_path):
        return shardmill.index(write_samples(tmp_path / "a.tar", range(4)), out=tmp_path / "index", **HERE).path

    @staticmethod
    def classifier():
        torch.manual_seed(0)
        shape = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
        config = transformers.ViTConfig(image_size=8, patch_size=4, num_labels=4, initializer_range=0.5, **shape)
        return transformers.ViTForImageClassification(config)

    @staticmethod
    def as_arguments(sample):
        pixels = np.array(sample["image"], "f4").transpose(2, 0, 1) / 255
        return {"pixel_values": pixels, "labels": int(sample["__key__"])}

    def test_pixel_values_train(self, index, tmp_path):
        images = TarImages(index, size=8, map=self.as_arguments)
        (trainer := trainer_of("Trainer", self.classifier(), tmp_path, images)).train()
        assert losses(trainer) == pytest.approx([self.classifier()(**images.take(range(4))).loss.item()], abs=1e-3)

    def test_pixel_values_stay_beside_ids(self, index, tmp_path):
        images = TarImages(
            index, size=8, map=lambda sample: self.as_arguments(sample) | {"input_ids": [1], "labels": [1]}
        )
        batch = trainer_of("Trainer", self.classifier(), tmp_path, images).data_collator([images[0], images[1]])
        assert batch["pixel_values"].equal(images.take([0, 1])["pixel_values"])

    @pytest.mark.parametrize(
        ("options", "message"),
        [
            ({}, "give TarImages a map="),
            ({"map": lambda sample: {"pixel_values": sample["image"]}}, "'pixel_values', a .*Image"),
        ],
    )
    def test_items_that_are_no_arguments_are_explained(self, index, tmp_path, options, message):
        with pytest.raises(UsageError, match=message):
            trainer_of("Trainer", self.classifier(), tmp_path, TarImages(index, **options)).train()
