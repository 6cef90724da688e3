"""Fine-tunes a small BERT on a Spark text column, with Hugging Face's Trainer on two workers.

train.run calls `loop` on every worker. If a worker is lost, it calls `loop` again on new workers,
and train.get_checkpoint then returns the last checkpoint that was reported.
"""

import itertools
import tempfile
from contextlib import nullcontext

import transformers

from orca import OrcaContext, init_orca_context, train

MODEL = "sentence-transformers/all-MiniLM-L6-v2"


class ShardTrainer(transformers.Trainer):
    def get_train_dataloader(self):
        # These are already this worker's own batches, so the Trainer must not divide them again.
        return self.train_dataset

    def get_resumed_dataloader(self, dataloader, num_batches):
        # The Trainer calls this when it resumes from a checkpoint in the middle of an epoch.
        return dataloader.skip(num_batches)


class Reporter(transformers.TrainerCallback):
    """Sends each of the Trainer's checkpoints to orca, with the latest loss."""

    def on_save(self, args, state, control, **_):
        # The Trainer may save a checkpoint before it has logged anything.
        logged = state.log_history[-1] if state.log_history else {}
        metrics = {"epoch": state.epoch, "loss": logged.get("loss")}
        train.report(metrics, checkpoint=f"{args.output_dir}/checkpoint-{state.global_step}")


def loop(config):
    tokenizer = transformers.AutoTokenizer.from_pretrained(config["model"])
    model = transformers.AutoModelForSequenceClassification.from_pretrained(config["model"])
    # The embeddings are half of all the weights, so freezing them makes training quicker.
    model.base_model.embeddings.requires_grad_(False)

    def tokenize(batch):
        tokens = tokenizer(list(batch["text"]), padding=True, truncation=True, max_length=64)
        return {**tokens.convert_to_tensors("np"), "labels": batch["liked"]}

    checkpoint = train.get_checkpoint()
    with (
        tempfile.TemporaryDirectory() as output,
        checkpoint.as_directory() if checkpoint else nullcontext() as folder,
    ):
        arguments = transformers.TrainingArguments(
            output,
            num_train_epochs=config["epochs"],
            learning_rate=1e-4,
            logging_strategy="epoch",
            save_strategy="epoch",
            use_cpu=train.get_device().type == "cpu",
            ddp_find_unused_parameters=False,
            disable_tqdm=True,
        )
        batches = train.get_dataset_shard("train").to_torch(8, transform=tokenize)
        trainer = ShardTrainer(model, arguments, train_dataset=batches, callbacks=[Reporter()])
        trainer.train(resume_from_checkpoint=folder and str(folder))
    return [weights.detach().cpu().numpy() for weights in model.parameters()]


init_orca_context(cores=2)
# The model learns to tell whether a made-up review is favourable.
things = ["film", "book", "meal", "hotel room", "concert", "new phone"]
degrees = ["", "really ", "rather ", "quite "]
verdicts = {"great": 1, "wonderful": 1, "excellent": 1, "awful": 0, "boring": 0, "terrible": 0}
reviews = OrcaContext.get_spark_session().createDataFrame(
    [
        (f"The {thing} was {degree}{verdict}.", verdicts[verdict])
        for thing, degree, verdict in itertools.product(things, degrees, verdicts)
    ],
    "text string, liked long",
)

result = train.run(
    loop, {"model": MODEL, "epochs": 3}, datasets={"train": reviews}, workers_per_node=2, seed=0
)
# The history has one entry for each call of train.report.
print(*result.history, sep="\n")
