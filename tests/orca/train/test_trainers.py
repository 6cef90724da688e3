"""Lightning's and Hugging Face's trainers continue at the right batch after a restart."""

import ast
from pathlib import Path

import pytest
import torch

from orca import train
from tests.orca.train.fake_worker import HUNDRED, saved, worker

pytestmark = pytest.mark.slow


def test_lightning_resumes_within_an_epoch(tmp_path):
    import lightning

    class Reporter(lightning.Callback):
        def on_train_batch_end(self, trainer, *_):
            trainer.save_checkpoint(tmp_path / "last.ckpt")
            train.report({}, checkpoint=tmp_path / "last.ckpt")

    def fit(path=None):
        seen = []

        class Model(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.layer = torch.nn.Linear(1, 1)

            def training_step(self, batch, _):
                seen.append(batch["id"].tolist())
                return self.layer.weight.sum()

            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters())

        trainer = lightning.Trainer(
            accelerator="cpu", max_epochs=3, callbacks=[Reporter()], barebones=True
        )
        trainer.fit(Model(), train.get_dataset_shard().to_torch(20), ckpt_path=path)
        return seen

    with worker(HUNDRED) as channel:
        whole = fit()
    for done in (5, 7):
        start = saved(channel, done - 1)
        with worker(HUNDRED, start=start), train.get_checkpoint().as_directory() as folder:
            assert fit(folder / "last.ckpt") == whole[done:]
    assert len(whole) == 15


@pytest.mark.parametrize("hook", ["on_train_epoch_end", "on_validation_end"])
def test_lightning_validates_and_resumes_after_an_epoch(tmp_path, hook):
    import lightning

    def report(self, trainer, _):
        if not trainer.sanity_checking:
            trainer.save_checkpoint(tmp_path / "last.ckpt")
            train.report({}, checkpoint=tmp_path / "last.ckpt")

    def fit(path=None):
        trained, validated = [], []

        class Model(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.layer = torch.nn.Linear(1, 1)

            def training_step(self, batch, _):
                trained.append(batch["id"].tolist())
                return self.layer.weight.sum()

            def validation_step(self, batch, _):
                validated.extend(batch["id"].tolist())

            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters())

        reporter = type("Reporter", (lightning.Callback,), {hook: report})()
        trainer = lightning.Trainer(
            accelerator="cpu", max_epochs=3, callbacks=[reporter], barebones=True
        )
        loaders = [train.get_dataset_shard(name).to_torch(20) for name in ("train", "val")]
        trainer.fit(Model(), *loaders, ckpt_path=path)
        assert sorted(validated[-100:]) == list(range(100))
        return trained

    with worker(HUNDRED, names=("train", "val")) as channel:
        whole = fit()
    for done in (1, 2):
        with (
            worker(HUNDRED, names=("train", "val"), start=saved(channel, done - 1)),
            train.get_checkpoint().as_directory() as folder,
        ):
            assert fit(folder / "last.ckpt") == whole[5 * done :]
    assert len(whole) == 15


def test_the_examples_trainer_resumes_within_an_epoch(tmp_path):
    import transformers

    # Only the example's classes are run, since the rest of it starts Spark.
    code = ast.parse((Path(__file__).parents[3] / "examples/own_loop_huggingface.py").read_text())
    code.body = [node for node in code.body if isinstance(node, ast.ClassDef)]
    exec(
        compile(code, "example", "exec"), example := {"transformers": transformers, "train": train}
    )

    def fit(output, folder=None):
        seen = []

        class Model(torch.nn.Linear):
            def forward(self, id):
                seen.append(id.tolist())
                return {"loss": self.weight.sum()}

        arguments = transformers.TrainingArguments(
            str(output), num_train_epochs=2, save_strategy="steps", save_steps=3, use_cpu=True
        )
        example["ShardTrainer"](
            Model(1, 1),
            arguments,
            train_dataset=train.get_dataset_shard().to_torch(20),
            callbacks=[example["Reporter"]()],
        ).train(resume_from_checkpoint=folder)
        return seen

    with worker(HUNDRED) as channel:
        whole = fit(tmp_path / "whole")
    with worker(HUNDRED, start=saved(channel)), train.get_checkpoint().as_directory() as folder:
        assert fit(tmp_path / "resumed", str(folder)) == whole[3:]
    assert len(whole) == 10
