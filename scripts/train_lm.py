"""Train a tiny language model on CPU. Stop it at any time, and run it again on any number of ranks.

torchrun --nproc-per-node 2 scripts/train_lm.py data/quickstart/gpt2 --checkpoint data/lm.pt --steps 20
torchrun --nproc-per-node 1 scripts/train_lm.py data/quickstart/gpt2 --checkpoint data/lm.pt --steps 40
"""

import argparse
import json
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from transformers import LlamaConfig, LlamaForCausalLM

from shardmill.loaders import ResumableLoader, TokenWindows


def train(data: Path, checkpoint: Path, steps: int, batch_size: int, length: int) -> None:
    windows = TokenWindows(data, length)
    loader = ResumableLoader(windows, batch_size, seed=0)  # its rank and world size are torch.distributed's
    torch.manual_seed(0)
    shape = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=windows.vocabulary.id_limit, use_cache=False, **shape))
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    parts, step = {"model": model, "optimizer": optimizer, "loader": loader}, 0
    if checkpoint.exists():
        saved = torch.load(checkpoint, weights_only=True)
        step = saved["step"]
        for name, part in parts.items():
            part.load_state_dict(saved[name])

    parallel = DistributedDataParallel(model)
    while step < steps:
        for batch in loader:
            loss = parallel(batch, labels=batch).loss * loader.loss_weight  # ranks may differ by one sample
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            step += 1
            totals = torch.tensor([loss.item() / dist.get_world_size(), batch.sum().item()], dtype=torch.float64)
            dist.all_reduce(totals)
            if dist.get_rank() == 0:
                print(json.dumps({"step": step, "loss": round(totals[0].item(), 5), "sum_of_ids": int(totals[1])}))
                if step % 10 == 0 or step == steps:
                    state = {"step": step, **{name: part.state_dict() for name, part in parts.items()}}
                    torch.save(state, draft := checkpoint.with_suffix(".tmp"))
                    draft.replace(checkpoint)
            if step == steps:
                break


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--checkpoint", type=Path, required=True)
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--batch-size", type=int, default=7, help="over all ranks")
    parser.add_argument("--length", type=int, default=64)
    arguments = parser.parse_args()
    dist.init_process_group("gloo")
    train(**vars(arguments))
    dist.destroy_process_group()
