"""Ordinary Horovod programs, which know nothing of orca. Each imports its own framework."""

import numpy as np

STEPS, BATCH, RATE = 4, 6, 0.1


def share(values, step, hvd):
    return values[step * BATCH : (step + 1) * BATCH][hvd.rank() :: hvd.size()]


def train_torch(x, y, weights):
    import horovod.torch as hvd
    import torch

    hvd.init()
    model = torch.nn.Linear(3, 1)
    if hvd.rank() == 0:  # the others get them from the broadcast
        model.load_state_dict({"weight": torch.tensor(weights.T), "bias": torch.zeros(1)})
    hvd.broadcast_parameters(model.state_dict(), root_rank=0)
    optimizer = torch.optim.SGD(model.parameters(), RATE)
    optimizer = hvd.DistributedOptimizer(optimizer, model.named_parameters())
    x, y = torch.tensor(x).float(), torch.tensor(y).float()[:, None]
    for step in range(STEPS):
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(model(share(x, step, hvd)), share(y, step, hvd)).backward()
        optimizer.step()
    return [parameter.detach().numpy().T for parameter in model.parameters()]


def train_tf_keras(x, y, weights):
    import horovod.tensorflow.keras as hvd
    from tensorflow import keras

    hvd.init()
    model = keras.Sequential([keras.layers.Dense(1, input_shape=(3,))])
    model.set_weights([weights, np.zeros(1)])
    model.compile(hvd.DistributedOptimizer(keras.optimizers.SGD(RATE)), "mse")
    model.fit(
        x[hvd.rank() :: hvd.size()],
        y[hvd.rank() :: hvd.size()],
        batch_size=BATCH // hvd.size(),
        shuffle=False,
        verbose=0,
        callbacks=[hvd.callbacks.BroadcastGlobalVariablesCallback(0)],
    )
    return model.get_weights()


def train_keras_3(x, y, weights):
    import horovod.tensorflow as hvd
    import keras
    import tensorflow as tf

    hvd.init()
    model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(1)])
    model.set_weights(hvd.broadcast_object([weights * (1 + hvd.rank()), np.zeros(1)]))
    optimizer = keras.optimizers.SGD(RATE)
    for step in range(STEPS):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((model(share(x, step, hvd))[:, 0] - share(y, step, hvd)) ** 2)
        gradients = tape.gradient(loss, model.weights)
        optimizer.apply([hvd.allreduce(gradient) for gradient in gradients], model.weights)
    return model.get_weights()


def ranks():
    import horovod.torch as hvd

    hvd.init()
    own = (hvd.rank(), hvd.local_rank(), hvd.local_size(), hvd.cross_rank(), hvd.cross_size())
    return hvd.allgather_object(own)
