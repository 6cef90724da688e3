"""The driver's side of recovery: the training state, its checkpoints, and `resume=True`.

A *job* is what a call of fit trains: its data, model and settings. A *run* is one job's training,
over all the calls and processes that continue it. docs/reference/saving.md describes it.
"""
