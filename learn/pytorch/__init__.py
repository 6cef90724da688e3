"""The PyTorch side of a worker.

Start with `runner.py`, which builds the `TrainState` of `state.py` and passes it to the training
loop in `loop.py`. The sub-packages hold what the loop calls.
"""
