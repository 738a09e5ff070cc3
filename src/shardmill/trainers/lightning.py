"""Resuming under Lightning, which counts an epoch's batches itself, and asks a loader for its length only once."""

from typing import Any

from shardmill.loaders import ResumableLoader


def resume_lightning(trainer: Any, loader: ResumableLoader, checkpoint: dict[str, Any]) -> None:
    """Load `checkpoint["loader"]`, and bring Lightning's count of batches in step. Call it in `on_load_checkpoint`.

    The two would differ once the data has grown, or the batch size has changed.
    """
    loader.load_state_dict(checkpoint["loader"])
    trainer.reload_dataloaders_every_n_epochs = trainer.reload_dataloaders_every_n_epochs or 1
    progress = checkpoint["loops"]["fit_loop"]["epoch_loop.batch_progress"]
    done = len(loader) - loader.steps_left
    if progress["is_last_batch"]:  # the loader is in the next epoch already, and Lightning is about to follow
        done = len(loader) if not done else progress["current"]["ready"]
    shift = done - progress["current"]["ready"]
    progress["current"] = {name: max(count + shift, 0) for name, count in progress["current"].items()}
