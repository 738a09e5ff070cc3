"""Trains a tiny model with Ray Train. Run it again, with any number of workers, and it goes on from its checkpoint.

python ray_train.py /shared/gpt2 /shared/runs --workers 2 --steps 10
"""

import argparse
import tempfile
from itertools import islice
from pathlib import Path

import ray.train
import ray.train.torch
import torch

from shardmill.loaders import ResumableLoader, TokenWindows


def train(config):
    windows = TokenWindows(config["data"], 16)
    loader = ResumableLoader(windows, global_batch_size=8)  # it finds its rank by itself. Do not `prepare_data_loader`
    size = windows.vocabulary.id_limit
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Embedding(size, 8), torch.nn.Linear(8, size))
    parallel = ray.train.torch.prepare_model(model)
    optimizer = torch.optim.AdamW(model.parameters())
    parts = {"model": model, "optimizer": optimizer, "loader": loader}
    if checkpoint := ray.train.get_checkpoint():
        with checkpoint.as_directory() as folder:
            saved = torch.load(Path(folder, "state.pt"), map_location="cpu", weights_only=True)
        for name, part in parts.items():
            part.load_state_dict(saved[name])

    while loader.step < config["steps"]:
        for batch in islice(loader, config["steps"] - loader.step):
            ids = batch.to(ray.train.torch.get_device())
            loss = torch.nn.functional.cross_entropy(parallel(ids[:, :-1]).transpose(1, 2), ids[:, 1:])
            (loss * loader.loss_weight).backward()
            optimizer.step()
            optimizer.zero_grad()
            if loader.step % 100 == 0 or loader.step == config["steps"]:
                report(parts, {"step": loader.step, "loss": loss.item()})


def report(parts, metrics):
    """Every rank reports, and one saves, since the loader's state is the same on all."""
    if ray.train.get_context().get_world_rank():
        return ray.train.report(metrics)
    with tempfile.TemporaryDirectory() as folder:
        torch.save({name: part.state_dict() for name, part in parts.items()}, Path(folder, "state.pt"))
        ray.train.report(metrics, ray.train.Checkpoint.from_directory(folder))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", help="a token dataset that every node can read")
    parser.add_argument("storage", help="a folder or URL for the checkpoints, which every node can write")
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--steps", type=int, default=10)
    arguments = parser.parse_args()
    ray.init(address="auto")  # the cluster of RAY_ADDRESS, or this machine's
    trainer = ray.train.torch.TorchTrainer(
        train,
        train_loop_config=vars(arguments),
        scaling_config=ray.train.ScalingConfig(num_workers=arguments.workers),
        run_config=ray.train.RunConfig(name="tiny", storage_path=arguments.storage),
    )
    print(trainer.fit().checkpoint.path)
