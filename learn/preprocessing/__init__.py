"""The preprocessors that `preprocessor=` takes. They need only NumPy and Arrow.

`learn.data.preprocessor` has their interface. `tabular` fits a `TabularPreprocessor`, `encoding`
applies the result, and `function` wraps a function of a batch. `saving` writes and reads both.
"""
