"""A tiny run of one of our trainers, whose `main` is for several ranks."""

import json
from pathlib import Path

import accelerate
import torch
import transformers
import transformers.distributed

from shardmill.loaders import Packed, Schedule, SftExamples
from shardmill.trainers import Trainer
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


def main(examples, out, batch_size, steps, mesh=None):
    """`mesh` has the sizes for transformers' own sharding of the model in `out`. It goes on from any checkpoint."""
    # transformers cannot save the optimizer of a model that it has sharded itself.
    settings = arguments(out, int(batch_size), int(steps), ddp_backend="gloo", save_only_model=bool(mesh))
    model = new_model()
    checkpoint = transformers.trainer_utils.get_last_checkpoint(out)
    if mesh:
        accelerate.Accelerator.multi_device = True  # or it would refuse a mesh of CPUs
        sharding = transformers.distributed.DistributedConfig(**json.loads(mesh))
        model = type(model).from_pretrained(f"{out}/model", distributed_config=sharding)
    (trainer := Trainer(model, settings, train_dataset=schedule_of(examples))).train(checkpoint)
    Path(out, f"losses of {settings.process_index}.json").write_text(json.dumps(losses(trainer)))
