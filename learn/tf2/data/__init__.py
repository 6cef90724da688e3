"""Turns Arrow blocks and tf.data Datasets into the batches that a Keras model takes."""
