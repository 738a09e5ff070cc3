"""The loader in the real torchtitan, which needs an environment of its own: `scripts/test --torchtitan`."""

import json
from dataclasses import replace

import pytest

from shardmill import UsageError
from shardmill.loaders import TokenWindows

pytest.importorskip("torchtitan")
from tests.titan.training import LENGTH, build_loader, configured


def override(name="data", **settings):
    return f"shardmill.trainers.titan.{name}={json.dumps(settings)}"


def test_a_run_on_two_ranks_goes_on_with_the_same_samples_and_losses_on_four(on_ranks, tokens, tiny, tmp_path):
    settings = json.dumps({"path": {"a": tokens, "b": tokens}, "stages": [[300, {"a": 1}], [1e6, {"a": 1, "b": 3}]]})

    def steps(out, *runs):
        (out := tmp_path / out).mkdir()
        for ranks, *bounds in runs:
            on_ranks(ranks, "tests.titan.training", settings, tiny, out, *bounds)
        logs = [[json.loads(path.read_text()) for path in out.glob(f"step {step} *")] for step in range(5)]
        return [sorted(one for log in own for one in log["samples"]) for own in logs], [own[0]["loss"] for own in logs]

    (samples, losses), (whole_samples, whole_losses) = steps("resumed", (2, 0, 2), (4, 2, 5)), steps("whole", (1, 0, 5))
    assert samples == whole_samples
    assert len({tuple(sample) for step in samples for sample in step}) > 35
    assert losses == pytest.approx(whole_losses, abs=1e-5)


def test_a_micro_batch_is_flat_and_shifted(tokens, tiny):
    loader = build_loader(configured(override(path=tokens)), tiny)
    batch = next(iter(loader))
    windows = [TokenWindows(tokens, LENGTH, documents=True)[sample.index] for sample in loader.loader.trace(0)]
    for found, name, part in (
        (batch.input, "input_ids", slice(-1)),
        (batch.labels, "labels", slice(1, None)),
        (batch.positions, "position_ids", slice(-1)),
    ):
        assert found.tolist() == [value for window in windows for value in window[name][part].tolist()]
    assert (batch.loss_token_counts, batch.padding_mask.any()) == (loader.loader.trained_tokens, False)


def test_validation_takes_each_held_out_window_once(tokenize, texts, tiny):
    from torchtitan.components.validator import Validator
    from torchtitan.config import apply_overrides

    path, config = tokenize(texts, val_ratio=0.1).path, configured()
    config.validator, config.override.imports = (
        Validator.Config(),
        [("shardmill.trainers.titan.validation_data", {"path": path})],
    )
    apply_overrides(config.override, config)
    batches = list(build_loader(config, tiny, of=replace(config.validator.dataloader, repeat=False)))  # as it does
    found = [row for batch in batches for row in batch.input[~batch.padding_mask].view(-1, LENGTH).tolist()]
    assert sorted(found) == sorted(window[:-1].tolist() for window in TokenWindows(path, LENGTH, "val"))


def test_another_tokenizer_and_too_many_documents_are_refused(tokenize, tiny, gpt2):
    config = configured(override(path=tokenize(list("abcdefghijklmnopqrstuvwxyz") * 4).path, max_num_documents=8))
    with pytest.raises(UsageError, match="hf_assets_path has another vocabulary"):
        build_loader(config, gpt2)
    with pytest.raises(UsageError, match="A micro-batch has 1. documents, and max_num_documents is 8"):
        next(iter(build_loader(config, tiny)))
