"""Hides the differences between Keras 3 and tf_keras, and isolates their global state."""
