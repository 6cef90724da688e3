"""Hides the differences between Keras 3 and tf_keras, patches them, and isolates their globals."""
