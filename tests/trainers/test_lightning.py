"""The manual's recipe for Lightning, on data that grows between runs."""

import lightning
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from shardmill.loaders import Records, ResumableLoader
from shardmill.trainers import resume_lightning

pytestmark = pytest.mark.xdist_group("growing")


class Module(lightning.LightningModule):
    def __init__(self, version):
        super().__init__()
        self.weight, self.seen, self.validated = torch.nn.Parameter(torch.zeros(())), [], []
        self.loader = ResumableLoader(Records(version / "records"), 4, collate_fn=len)

    def train_dataloader(self):
        return self.loader

    def val_dataloader(self):
        return [0]

    def on_save_checkpoint(self, checkpoint):
        checkpoint["loader"] = self.loader.state_dict()

    def on_load_checkpoint(self, checkpoint):
        resume_lightning(self.trainer, self.loader, checkpoint)

    def training_step(self, batch):
        self.seen.append((self.current_epoch, self.optimizers().param_groups[0]["lr"]))
        return self.weight * batch

    def validation_step(self, batch):
        self.validated.append(self.current_epoch)

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), 1)
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)]


def fit(version, out, checkpoint=None):
    saving = [
        ModelCheckpoint(out, "{step}", every_n_train_steps=1, save_top_k=-1),
        ModelCheckpoint(out, "{epoch}", save_top_k=-1),
    ]
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "num_sanity_val_steps": 0}
    lightning.Trainer(accelerator="cpu", max_epochs=3, callbacks=saving, **quiet).fit(
        module := Module(version), ckpt_path=checkpoint
    )
    return module


@pytest.mark.filterwarnings("ignore", "error:The data has grown")
def test_lightnings_epochs_end_where_the_loaders_do(versions, tmp_path):
    fit(versions[0], tmp_path / "old")  # of 5 steps, and later of 9
    for name, steps_left in (("step=2", 3), ("step=5", 0), ("epoch=0", 0)):
        same, grown = (fit(versions[n], tmp_path / f"{name} on {n}", tmp_path / f"old/{name}.ckpt") for n in (0, 1))
        assert [epoch for epoch, _ in grown.seen] == [0] * steps_left + [1] * 9 + [2] * 9
        assert (set(grown.seen), grown.validated, grown.loader.epoch) == (set(same.seen), same.validated, 3)
    again = fit(versions[1], tmp_path / "again", tmp_path / "step=2 on 1/step=5.ckpt")
    assert [epoch for epoch, _ in again.seen] == [1] * 9 + [2] * 9
