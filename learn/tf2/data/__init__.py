"""Turns blocks and tf.data data sets into the batches that a Keras model takes."""
