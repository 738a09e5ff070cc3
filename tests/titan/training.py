"""Steps as torchtitan takes them, with its command line, configuration, tokenizer, loss and checkpoints.

Its engine needs an accelerator, so a tiny model and a loop of our own stand in for that.
"""

import json
from itertools import islice
from pathlib import Path

import torch
import torch.distributed as dist
from torchtitan.components.checkpointer import DATALOADER, CheckpointManager
from torchtitan.components.loss import cross_entropy_loss
from torchtitan.config import ConfigLoader, apply_overrides

LENGTH, TOKENS_IN_A_STEP = 16, 128


def configured(*overrides):
    """One of torchtitan's own configurations, as its Trainer has it after `--override`."""
    flags = [word for each in overrides for word in ("--override", each)]
    config = ConfigLoader().load(
        ["--module", "torchtitan_recipes.tests.models.llama3", "--config", "llama3_debugmodel", *flags]
    )
    apply_overrides(config.override, config)
    return config


def build_loader(config, tokenizer_folder, rank=0, world_size=1, of=None):
    tokenizer = config.tokenizer.build(tokenizer_path=str(tokenizer_folder))
    sizes = {"max_context_length": LENGTH, "num_tokens_per_microbatch": 2 * LENGTH}
    return (of or config.dataloader).build(dp_world_size=world_size, dp_rank=rank, tokenizer=tokenizer, **sizes)


def main(settings, tokenizer_folder, out, first_step, stop_step):
    dist.init_process_group("gloo")
    rank, world_size = dist.get_rank(), dist.get_world_size()
    loader = build_loader(configured(f"shardmill.trainers.titan.data={settings}"), tokenizer_folder, rank, world_size)
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Embedding(600, 8), torch.nn.Linear(8, 600))
    optimizer = torch.optim.SGD(model.parameters(), 1)
    parts = {
        "model_parts": [model],
        "optimizers": optimizer,
        "lr_schedulers": torch.optim.lr_scheduler.StepLR(optimizer, 99),
    }
    others = {"ema": None, "sd_adapter": None, "extra_states": {DATALOADER: loader}, "base_folder": out}
    checkpointer = CheckpointManager.Config(interval=1, keep_latest_k=0).build(**parts, **others)
    assert checkpointer.load() == (first_step != "0")
    micro_batches = iter(loader)
    for step in range(int(first_step), int(stop_step)):
        own = list(islice(micro_batches, TOKENS_IN_A_STEP // (2 * LENGTH * world_size)))
        dist.all_reduce(trained := sum(each.loss_token_counts for each in own))
        loss = sum(cross_entropy_loss(model(each.input), each.labels) for each in own) / trained
        loss.backward()
        for tensor in (loss := loss.detach(), *(parameter.grad for parameter in model.parameters())):
            dist.all_reduce(tensor)
        optimizer.step()
        optimizer.zero_grad()
        samples = [sample for each in own for sample in each.input.view(-1, LENGTH).tolist()]
        Path(out, f"step {step} rank {rank}.json").write_text(json.dumps({"loss": loss.item(), "samples": samples}))
        checkpointer.save(step + 1)
    checkpointer.close()
