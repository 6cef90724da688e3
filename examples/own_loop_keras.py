"""Trains a tf_keras model with MultiWorkerMirroredStrategy, on the rows of a Spark DataFrame.

train.run calls `loop` on every worker. If a worker is lost, it calls `loop` again on new workers,
and train.get_checkpoint then returns the last checkpoint that was reported.
"""

from pyspark.sql import functions as F

from orca import OrcaContext, init_orca_context, train


def loop(config):
    import tensorflow as tf
    import tf_keras as keras  # Keras 3 cannot train with this strategy.

    # The strategy must be created before TensorFlow does anything else.
    strategy = tf.distribute.MultiWorkerMirroredStrategy()
    with strategy.scope():
        layers = [keras.Input((2,)), keras.layers.Dense(32, "relu"), keras.layers.Dense(1)]
        model = train.prepare_model(keras.Sequential(layers))
        loss = keras.losses.BinaryCrossentropy(from_logits=True)
        model.compile(keras.optimizers.Adam(config["rate"]), loss)
        model.optimizer.build(model.trainable_variables)

    done = 0
    if checkpoint := train.get_checkpoint():
        done = checkpoint["epochs"]
        model.set_weights(checkpoint["model"])
        model.optimizer.set_weights(checkpoint["optimizer"])

    def report(epoch, logs):
        state = {"model": model.get_weights(), "optimizer": list(model.optimizer.variables)}
        train.report({"epoch": epoch, **logs}, checkpoint={"epochs": epoch + 1, **state})

    shard = train.get_dataset_shard("train")
    model.fit(
        shard.to_tf(32, feature_cols=["a", "b"], label_cols=["inside"], strategy=strategy),
        steps_per_epoch=shard.steps(32),
        initial_epoch=done,
        epochs=config["epochs"],
        callbacks=[keras.callbacks.LambdaCallback(on_epoch_end=report)],
        verbose=0,
    )
    return model.get_weights()


init_orca_context(cores=2)
# The model learns to tell whether a random point lies inside a circle.
points = OrcaContext.get_spark_session().range(2000)
points = points.select(F.randn(1).alias("a"), F.randn(2).alias("b"))
points = points.withColumn("inside", (F.hypot("a", "b") < 1.2).cast("double"))

result = train.run(
    loop,
    {"epochs": 3, "rate": 0.02},
    datasets={"train": points},
    backend="tf2",
    workers_per_node=2,
    seed=0,
)
# The history has one entry for each call of train.report.
print(*result.history, sep="\n")
