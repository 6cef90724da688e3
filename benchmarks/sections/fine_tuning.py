"""Fine-tuning of a small BERT on two workers, beside Hugging Face's Trainer on two processes.

Both train all weights with fused AdamW, on shuffled batches that are padded to their longest row.
The Trainer gets rows that are tokenized beforehand, and saves nothing. orca reads raw text from
Spark, and takes its usual snapshots. `make pretrained` downloads the model.
"""

import os
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.multiprocessing as mp
import transformers

from benchmarks import checks, sessions, targets
from benchmarks.apart import apart
from benchmarks.contenders import ddp
from benchmarks.figures import Figures, Measure
from benchmarks.job import Epoch, Trained
from benchmarks.options import Options
from benchmarks.turns import alternate
from benchmarks.workloads import WORKERS
from learn.machine import use_huge_pages
from orca.data import TextPreprocessor
from orca.learn.pytorch import Estimator

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
_BATCH_SIZE, _MAX_LENGTH, _RATE = 32, 64, 5e-5
_WORDS = (
    ["awful", "boring", "slow", "the", "film", "was", "and", "very"],
    ["great", "lovely", "quick", "the", "film", "was", "and", "very"],
)
_PEER = "Hugging Face's Trainer"
_THROUGHPUT = targets.throughput("fine-tuning", _PEER)  # The target is a ratio of 1.0 or more.
_WHOLE_CALL = Measure("Fine-tuning, the whole call on started workers", "s", targets.ORCA)
_LOSS = Measure("Final loss, fine-tuning")

Rows = list[tuple[str, int]]


def run(options: Options, folder: Path) -> Figures:
    count = options.rows or options.scaled(1024, 2 * _BATCH_SIZE)
    rows, epochs = _rows(count - count % _BATCH_SIZE), options.epochs or 1
    print(f"{len(rows):,} texts, {epochs} epochs.")
    turns = {
        _PEER: partial(apart, _trainer_turn, rows, epochs),
        targets.ORCA: partial(apart, _orca_turn, rows, epochs),
    }
    figures = alternate(turns, options.rounds or 2)
    if len(rows) * epochs >= 16 * _BATCH_SIZE:  # Fewer steps do not reliably lower the loss.
        checks.check_losses(figures.samples(_LOSS), untrained=float(np.log(2)))
    return figures


def _rows(count: int) -> Rows:
    """Returns made-up reviews of about 20 words, whose lengths vary as those of messages do."""
    random = np.random.default_rng(0)
    lengths = random.lognormal(2.8, 0.6, count).astype(int) + 1
    return [(" ".join(random.choice(_WORDS[n % 2], k)), n % 2) for n, k in enumerate(lengths)]


def _make_model() -> Any:
    return transformers.AutoModelForSequenceClassification.from_pretrained(MODEL)


def _orca_turn(rows: Rows, epochs: int) -> Figures:
    with sessions.with_orca() as spark:
        df = spark.createDataFrame(rows, "text string, liked long").cache()
        estimator = Estimator.from_torch(
            model=_make_model,
            optimizer=partial(torch.optim.AdamW, lr=_RATE, weight_decay=0.0, fused=True),
            preprocessor=TextPreprocessor(MODEL, max_length=_MAX_LENGTH),
            workers_per_node=WORKERS,
        )
        columns: dict[str, Any] = {"feature_cols": ["text"], "label_cols": ["liked"]}
        estimator.fit(df, 0, **columns)  # This starts the workers.
        began = time.perf_counter()
        history = estimator.fit(df, epochs, batch_size=_BATCH_SIZE, **columns)
        seconds = time.perf_counter() - began
        done = [Epoch(stats["num_samples"], stats["seconds"]) for stats in history]
        trained = Trained(estimator.get_model().state_dict(), done)
    return _figures(targets.ORCA, rows, epochs, trained).add(_WHOLE_CALL, targets.ORCA, seconds)


def _trainer_turn(rows: Rows, epochs: int) -> Figures:
    use_huge_pages()  # The peer's processes inherit this setting, which orca's workers also have.
    with tempfile.TemporaryDirectory() as scratch:
        mp.spawn(_train, (rows, epochs, Path(scratch)), WORKERS)
        trained = ddp.load(Path(scratch, "trained.pt"))
        seconds = float(Path(scratch, "seconds").read_text())
    figures = _figures(_PEER, rows, epochs, trained)
    return figures.add(_WHOLE_CALL, _PEER, seconds)


def _train(rank: int, rows: Rows, epochs: int, scratch: Path) -> None:
    """Runs the Trainer in one process, with the variables that torchrun would set."""
    ranks = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": WORKERS, "LOCAL_WORLD_SIZE": WORKERS}
    variables = ranks | {"MASTER_ADDR": "127.0.0.1", "OMP_NUM_THREADS": 1}
    os.environ.update({name: str(value) for name, value in variables.items()})
    torch.set_num_threads(1)
    # A file joins the processes, since the default store would listen on every interface.
    torch.distributed.init_process_group(
        "gloo", f"file://{scratch}/store", rank=rank, world_size=WORKERS
    )
    done: list[Epoch] = []

    class Clock(transformers.TrainerCallback):
        def on_epoch_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
            self.began, self.first_step = time.perf_counter(), state.global_step

        def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
            steps = state.global_step - self.first_step
            done.append(Epoch(steps * _BATCH_SIZE, time.perf_counter() - self.began))

    arguments = transformers.TrainingArguments(
        str(scratch),
        per_device_train_batch_size=_BATCH_SIZE // WORKERS,
        num_train_epochs=epochs,
        learning_rate=_RATE,
        lr_scheduler_type="constant",
        optim="adamw_torch_fused",
        max_grad_norm=0.0,
        save_strategy="no",
        logging_strategy="no",
        report_to="none",
        use_cpu=True,
        ddp_backend="gloo",
        ddp_find_unused_parameters=False,
        disable_tqdm=True,
    )
    tokenizer, model = transformers.AutoTokenizer.from_pretrained(MODEL), _make_model()
    tokenize = partial(tokenizer, truncation=True, max_length=_MAX_LENGTH)
    trainer = transformers.Trainer(
        model,
        arguments,
        data_collator=transformers.DataCollatorWithPadding(tokenizer),
        train_dataset=[{**tokenize(text), "labels": label} for text, label in rows],
        callbacks=[Clock()],
    )
    if trainer.accelerator.num_processes != WORKERS:
        raise checks.WorkError("The Trainer has not joined its peer.")
    torch.distributed.barrier()
    began = time.perf_counter()
    trainer.train()
    if rank == 0:
        (scratch / "seconds").write_text(str(time.perf_counter() - began))
        torch.save(Trained(model.state_dict(), done), scratch / "trained.pt")
    torch.distributed.barrier()
    os._exit(0)  # Gloo's threads sometimes abort a process that shuts down in the usual way.


def _figures(contender: str, rows: Rows, epochs: int, trained: Trained) -> Figures:
    """Checks the work, and computes the loss here rather than trusting the contender's report."""
    checks.check_rows(contender, sum(epoch.rows for epoch in trained.epochs), len(rows) * epochs)
    model, tokenizer = _make_model(), transformers.AutoTokenizer.from_pretrained(MODEL)
    model.load_state_dict(trained.weights)
    texts, labels = zip(*rows[: 2 * _BATCH_SIZE], strict=True)
    inputs = tokenizer(
        list(texts), padding=True, truncation=True, max_length=_MAX_LENGTH, return_tensors="pt"
    )
    with torch.no_grad():
        loss = model(**inputs, labels=torch.tensor(labels)).loss.item()
    speeds = (epoch.rows / epoch.seconds for epoch in trained.epochs)
    return Figures().add(_THROUGHPUT, contender, *speeds).add(_LOSS, contender, loss)
