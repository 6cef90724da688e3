"""Turns Arrow blocks into batches of NumPy arrays, in the same way for every framework.

`plan` decides which rows make up each batch. `block_reader` fetches them from the blocks a window
at a time, `decoded_rows` converts each window to NumPy, and `batches` puts those three together.

So a row is Arrow in a block, NumPy in a window and in a `Batch`, and a tensor once the framework
has taken the batch. Sparse vectors are the exception: they stay compressed within a window.
"""
