"""Train a tiny language model on CPU. Stop it at any time, and run it again on any number of ranks.

torchrun --nproc-per-node 2 scripts/train_lm.py data/quickstart/gpt2 --checkpoint data/lm.pt --steps 20
torchrun --nproc-per-node 1 scripts/train_lm.py data/quickstart/gpt2 --checkpoint data/lm.pt --steps 40 --anneal-at 20

The second command changes the mix from that step on. At the end, each says where its worst batch came from.
"""

import argparse
import json
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from transformers import LlamaConfig, LlamaForCausalLM

from shardmill.loaders import Packed, ResumableLoader, Schedule, TokenDocuments, TokenWindows


def plan(data: Path, length: int, samples: int, annealed_from: int) -> Schedule:
    """Windows of the stream, and then mostly whole documents. A real run would have several datasets."""
    sources = {
        "windows": TokenWindows(data, length, documents=True),
        "documents": Packed(TokenDocuments(data), length + 1),
    }
    stages = [(annealed_from, {"windows": 1.0}), (samples - annealed_from, {"windows": 0.2, "documents": 0.8})]
    return Schedule(sources, [stage for stage in stages if stage[0]])


def train(data: Path, checkpoint: Path, steps: int, anneal_at: int | None, batch_size: int, length: int) -> None:
    first_steps = steps if anneal_at is None else min(anneal_at, steps)
    schedule = plan(data, length, steps * batch_size, first_steps * batch_size)
    loader = ResumableLoader(schedule, batch_size)  # its rank and world size are torch.distributed's
    torch.manual_seed(0)
    shape = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=schedule.vocabulary.id_limit, **shape))
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    parts = {"model": model, "optimizer": optimizer, "loader": loader}
    if checkpoint.exists():
        saved = torch.load(checkpoint, weights_only=True)
        for name, part in parts.items():
            part.load_state_dict(saved[name])

    parallel, is_first_rank, losses = DistributedDataParallel(model), dist.get_rank() == 0, {}
    if is_first_rank:
        print(schedule, file=sys.stderr)
    for batch in loader:
        # Ranks differ in their tokens, so each divides by those of all. DDP then takes the mean of the ranks.
        loss = parallel(**batch, num_items_in_batch=loader.trained_tokens).loss
        (loss * dist.get_world_size()).backward()
        optimizer.step()
        optimizer.zero_grad()
        totals = torch.tensor([loss.item(), batch["labels"].clamp(min=0).sum().item()], dtype=torch.float64)
        dist.all_reduce(totals)
        losses[loader.step - 1] = totals[0].item()
        if is_first_rank:
            print(json.dumps({"step": loader.step, "loss": round(totals[0].item(), 5), "sum_of_ids": int(totals[1])}))
            if loader.step % 10 == 0 or loader.step == steps:
                torch.save(
                    {name: part.state_dict() for name, part in parts.items()}, draft := checkpoint.with_suffix(".tmp")
                )
                draft.replace(checkpoint)
    if is_first_rank and losses:
        worst = max(losses, key=losses.get)
        print(f"The highest loss was that of batch {worst}:\n{loader.trace(worst)}", file=sys.stderr)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--checkpoint", type=Path, required=True)
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--anneal-at", type=int, metavar="STEP", help="where the second stage begins")
    parser.add_argument("--batch-size", type=int, default=7, help="over all ranks")
    parser.add_argument("--length", type=int, default=64)
    arguments = parser.parse_args()
    dist.init_process_group("gloo")
    train(**vars(arguments))
    dist.destroy_process_group()
