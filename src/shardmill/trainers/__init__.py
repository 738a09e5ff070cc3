"""The Hugging Face Trainer and TRL's SFTTrainer, for shardmill's datasets. TRL is imported only for the latter."""

from typing import TYPE_CHECKING, Any

from shardmill.trainers.pack_check import check_packs
from shardmill.trainers.trainer import Trainer

if TYPE_CHECKING:
    from shardmill.trainers.sft_trainer import SFTTrainer

__all__ = ["SFTTrainer", "Trainer", "check_packs"]


def __getattr__(name: str) -> Any:
    if name != "SFTTrainer":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from shardmill.trainers.sft_trainer import SFTTrainer

    return SFTTrainer
