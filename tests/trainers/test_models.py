"""What real models compute on our packed batches, against the same sequences one by one."""

import inspect
from itertools import pairwise

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from transformers import modeling_flash_attention_utils as flash

from shardmill.loaders import Packed, PadCollator, ResumableLoader, SftExamples, TokenWindows

SHAPE = {
    "vocab_size": 600,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "initializer_range": 0.5,
}


def attend(q, k, v, causal=True, softmax_scale=None, **_):
    """`flash_attn_func`, by its documentation: batch, length, heads, width."""
    heads_first = (part.transpose(1, 2) for part in (q, k, v))
    return F.scaled_dot_product_attention(*heads_first, is_causal=causal, scale=softmax_scale).transpose(1, 2)


def attend_varlen(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, causal=True, softmax_scale=None):
    assert cu_seqlens_q.dtype == torch.int32
    assert cu_seqlens_q.equal(cu_seqlens_k)
    assert cu_seqlens_q[-1] == len(q)
    assert min(max_seqlen_q, max_seqlen_k) >= cu_seqlens_q.diff().max()
    spans = pairwise(cu_seqlens_q.tolist())
    return torch.cat([attend(*(part[None, a:b] for part in (q, k, v)), causal, softmax_scale)[0] for a, b in spans])


@pytest.fixture
def model_on(monkeypatch):
    def make(attention, kind="Llama", **more):
        torch.manual_seed(0)
        config = getattr(transformers, f"{kind}Config")(**SHAPE, **more)
        model = transformers.AutoModelForCausalLM.from_config(config).eval()
        if attention == "flash_attention_2":  # all of transformers' own path runs; only the CUDA kernels are replaced
            if transformers.__version__ == "5.6.0":
                pytest.skip("this release fails on any batch under FlashAttention")
            kernels = attend, attend_varlen, None, flash._pad_input, flash._unpad_input
            monkeypatch.setattr(flash, "_lazy_imports", lambda *_, **__: kernels)
            monkeypatch.setattr(flash, "_loaded_implementation", None)
            monkeypatch.setattr("transformers.integrations.flash_attention.get_target_dtype", lambda *_: None)
        model.config._attn_implementation = attention
        return model

    return make


def sequences_in(packs):
    return [
        {name: pack[name][None, start:stop] for name in ("input_ids", "labels")}
        for pack in packs
        for start, stop in pairwise(pack["cu_seqlens"].tolist())
    ]


@torch.no_grad()
def loss_sum(model, batch):
    return model(**batch, num_items_in_batch=1).loss


def four_packs(kind, examples, tokens):
    dataset = Packed(SftExamples(examples), 300) if kind == "examples" else TokenWindows(tokens, 200, documents=True)
    [indices] = next(iter(ResumableLoader(range(len(dataset)), 4)))[None].tolist()
    return dataset, [dataset[index] for index in indices]


@pytest.mark.parametrize("flat", [False, True])
@pytest.mark.parametrize("kind", ["examples", "documents"])
@pytest.mark.parametrize("attention", ["eager", "sdpa", "flash_attention_2"])
def test_packs_have_the_loss_of_their_sequences(model_on, examples, tokens, attention, kind, flat):
    dataset, packs = four_packs(kind, examples, tokens)
    batch = next(iter(ResumableLoader(dataset, 4, collate_fn=PadCollator(flat=True) if flat else None)))
    assert len(batch["input_ids"]) == (1 if flat else 4)
    assert len(sequences_in(packs)) > 6
    plain = model_on("eager")
    apart = sum(loss_sum(plain, sequence) for sequence in sequences_in(packs))
    model = model_on(attention)
    torch.testing.assert_close(loss_sum(model, batch), apart, rtol=1e-5, atol=0)
    assert abs(loss_sum(model, {name: batch[name] for name in ("input_ids", "labels")}) / apart - 1) > 1e-4


FAMILIES = {
    "Llama": {},
    "Mistral": {"sliding_window": 16},
    "Qwen3": {"head_dim": 16},
    "Gemma3Text": {"head_dim": 16, "sliding_window": 16, "layer_types": ["sliding_attention", "full_attention"]},
    "Phi3": {"pad_token_id": 0, "eos_token_id": 0},
    "Olmo2": {"eos_token_id": 0},
    "Mixtral": {"num_local_experts": 2},
    "GPTNeoX": {},
    "GPT2": {"bos_token_id": 0, "eos_token_id": 0},
}


@pytest.mark.parametrize("flat", [False, True])
@pytest.mark.parametrize("family", FAMILIES)
def test_the_batch_alone_keeps_packs_apart_in_each_family(model_on, examples, tokens, family, flat):
    model, packs = model_on("sdpa", family, **FAMILIES[family]), four_packs("examples", examples, tokens)[1]
    batch = PadCollator(flat=flat)(packs)
    apart = sum(loss_sum(model, sequence) for sequence in sequences_in(packs))
    torch.testing.assert_close(loss_sum(model, batch), apart, rtol=1e-5, atol=0)
    del batch["use_cache"]
    assert abs(loss_sum(model, batch) / apart - 1) > 1e-4, "the model's own default, a cache, would leak"


def test_flash_attention_needs_the_keys_that_transformers_names(model_on, examples, tokens):
    batch, model = PadCollator()(four_packs("examples", examples, tokens)[1]), model_on("flash_attention_2")
    without = {name: batch[name] for name in ("input_ids", "labels", "position_ids", "cu_seqlens")}
    assert abs(loss_sum(model, without) / loss_sum(model, batch) - 1) > 1e-4


def test_every_value_of_a_batch_can_be_moved_to_a_device(examples):
    moved = {name: value.to("cpu") for name, value in Packed(SftExamples(examples), 300).take([0, 1]).items()}
    assert moved["use_cache"] is False


def test_a_flat_batch_is_what_transformers_own_collator_makes(examples):
    items = [SftExamples(examples)[n] for n in range(5)]
    theirs = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True, return_seq_idx=True)(items)
    ours = PadCollator(flat=True)(items)
    assert not ours.pop("use_cache")
    assert {name: value.tolist() for name, value in ours.items()} == {
        name: np.asarray(value).tolist() for name, value in theirs.items()
    }
    assert ours["seq_idx"].dtype == theirs["seq_idx"].dtype


def by_sequence(plain, time_axis, offsets_of):
    """A stand-in for a CUDA kernel: the library's own PyTorch code, run on each sequence that it is told of."""

    def kernel(*arguments, **options):
        length = arguments[0].shape[time_axis]
        offsets = offsets_of(options) or [0, length]
        options = {name: value for name, value in options.items() if "seq" not in name and name != "position_ids"}

        def cut(value, start, stop):
            is_by_token = torch.is_tensor(value) and value.dim() >= 3 and value.shape[time_axis] == length
            return value.narrow(time_axis, start, stop - start) if is_by_token else value

        results = [
            plain(*(cut(value, *span) for value in arguments), **{n: cut(v, *span) for n, v in options.items()})
            for span in pairwise(offsets)
        ]
        if isinstance(results[0], tuple):  # the output, and a state that training does not use
            return torch.cat([output for output, _ in results], time_axis), None
        return torch.cat(results, time_axis)

    return kernel


HYBRIDS = {
    "Lfm2": {"layer_types": ["conv", "full_attention"]},
    "Qwen3_5Text": {
        "layer_types": ["linear_attention", "full_attention"],
        "linear_key_head_dim": 8,
        "linear_value_head_dim": 8,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 2,
    },
}


@pytest.mark.parametrize("kind", HYBRIDS)
def test_hybrid_models_take_a_flat_batch(model_on, examples, tokens, monkeypatch, kind):
    model, packs = model_on("sdpa", kind, **HYBRIDS[kind]), four_packs("examples", examples, tokens)[1]
    module, batch = inspect.getmodule(model), PadCollator(flat=True)(packs)
    if not hasattr(module, "causal_conv1d_forward"):
        pytest.skip("this transformers does not hand a pack's boundaries to its kernels in this way")
    apart = sum(loss_sum(model, sequence) for sequence in sequences_in(packs))
    with pytest.raises(ValueError, match="can't keep packed sequences apart"):  # without kernels it refuses
        loss_sum(model, batch)

    def from_seq_idx(options):
        return "seq_idx" in options and [0, *options["seq_idx"][0].bincount().cumsum(0).tolist()]

    def from_cu_seqlens(options):
        return options.get("cu_seqlens") is not None and options["cu_seqlens"].tolist()

    convolve = by_sequence(module.causal_conv1d_fn, 2, from_seq_idx)
    monkeypatch.setattr(module, "causal_conv1d_fn", convolve)
    if recur := getattr(module, "torch_chunk_gated_delta_rule", None):
        recur = by_sequence(recur, 1, from_cu_seqlens)
        monkeypatch.setattr(module, "torch_chunk_gated_delta_rule", recur)
    torch.testing.assert_close(loss_sum(model, batch), apart, rtol=1e-5, atol=0)


@pytest.mark.parametrize("use_cache", [False, True])
def test_transformers_own_trainer_keeps_packs_apart_in_a_model_that_it_makes(
    model_on, examples, tokens, tmp_path, use_cache
):
    model, packs = model_on("sdpa"), four_packs("examples", examples, tokens)[1]
    trained = sum(int((pack["labels"] != -100).sum()) for pack in packs)
    apart = float(sum(loss_sum(model, sequence) for sequence in sequences_in(packs))) / trained
    arguments = transformers.TrainingArguments(
        tmp_path, use_cache=use_cache, max_steps=1, per_device_train_batch_size=4, save_strategy="no", use_cpu=True
    )
    trainer = transformers.Trainer(None, arguments, PadCollator(), packs, model_init=lambda: model_on("sdpa"))
    assert trainer.train().training_loss == pytest.approx(apart, rel=1e-5)
