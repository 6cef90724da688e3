"""Exports an estimator's model, and loads the result as a `Predictor`.

`writing` makes and checks an export's files, `folder` stores them, `contents` says what they mean,
and `predictor` predicts with them. docs/reference/export.md describes the format.
"""
