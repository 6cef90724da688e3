"""Runs PyTorch Lightning's Trainer on two workers, on the rows of a Spark DataFrame.

train.run calls `loop` on every worker. If a worker is lost, it calls `loop` again on new workers,
and train.get_checkpoint then returns the last checkpoint that was reported.
"""

import os
import tempfile
from contextlib import nullcontext

import lightning
import torch
from pyspark.sql import functions as F
from torch import nn

from orca import OrcaContext, init_orca_context, train


class Classifier(lightning.LightningModule):
    def __init__(self, rate):
        super().__init__()
        self.rate = rate
        self.layers = nn.Sequential(nn.Linear(2, 32), nn.ReLU(), nn.Linear(32, 2))

    def training_step(self, batch, _):
        x, y = batch
        loss = nn.functional.cross_entropy(self.layers(x), y)
        self.log("loss", loss, on_step=False, on_epoch=True, sync_dist=True)
        return loss

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), self.rate)


class Reporter(lightning.Callback):
    """Sends the metrics and a checkpoint to orca after each epoch."""

    def on_train_epoch_end(self, trainer, module):
        with tempfile.TemporaryDirectory() as folder:
            # Every worker must make this call, although only the first one writes the file.
            trainer.save_checkpoint(f"{folder}/last.ckpt")
            metrics = {"epoch": trainer.current_epoch, **trainer.callback_metrics}
            train.report(metrics, checkpoint=folder)


def loop(config):
    on_this_node = int(os.environ["LOCAL_WORLD_SIZE"])
    trainer = lightning.Trainer(
        accelerator=train.get_device().type,
        strategy="ddp",
        devices=on_this_node,
        num_nodes=train.world_size() // on_this_node,
        max_epochs=config["epochs"],
        callbacks=[Reporter()],
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
    )
    model = Classifier(config["rate"])
    batches = train.get_dataset_shard("train").to_torch(
        32, feature_cols=["a", "b"], label_cols=["inside"]
    )
    checkpoint = train.get_checkpoint()
    with checkpoint.as_directory() if checkpoint else nullcontext() as folder:
        trainer.fit(model, batches, ckpt_path=folder and folder / "last.ckpt")
    return [weights.detach().cpu().numpy() for weights in model.parameters()]


init_orca_context(cores=2)
# The model learns to tell whether a random point lies inside a circle.
points = OrcaContext.get_spark_session().range(2000)
points = points.select(F.randn(1).alias("a"), F.randn(2).alias("b"))
points = points.withColumn("inside", (F.hypot("a", "b") < 1.2).cast("long"))

result = train.run(
    loop, {"epochs": 3, "rate": 0.02}, datasets={"train": points}, workers_per_node=2, seed=0
)
# The history has one entry for each call of train.report.
print(*result.history, sep="\n")
