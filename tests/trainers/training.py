"""A tiny run of one of our trainers. As a program: DATA OUT BATCH_SIZE STEPS, on any number of ranks."""

import sys

import torch
import transformers

from shardmill import trainers
from shardmill.loaders import Packed, Schedule, SftExamples
from tests.trainers.test_models import SHAPE


def new_model():
    torch.manual_seed(0)
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**SHAPE))


def arguments(out, batch_size=2, steps=5, kind=transformers.TrainingArguments, **more):
    settings = {"use_cpu": True, "bf16": False, "logging_steps": 1, "save_steps": 3, "disable_tqdm": True}
    optimizer = {"optim": "sgd", "learning_rate": 0.02, "lr_scheduler_type": "constant", "max_grad_norm": 0}
    sizes = {"per_device_train_batch_size": batch_size, "gradient_accumulation_steps": 2, "max_steps": steps}
    return kind(output_dir=str(out), **settings | optimizer | sizes | more)


def losses(trainer):
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


def schedule_of(examples, count=40):
    return Schedule({"chats": Packed(SftExamples(examples), 200)}, [(count, {"chats": 1})])


if __name__ == "__main__":
    examples, out, batch_size, steps = sys.argv[1:]
    settings = arguments(out, int(batch_size), int(steps), ddp_backend="gloo")
    trainers.Trainer(new_model(), settings, train_dataset=schedule_of(examples)).train()
    torch.distributed.destroy_process_group()
