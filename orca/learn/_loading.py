"""Decides which preprocessor an estimator uses after it has loaded weights.

Weights are only right for inputs that are encoded as they were in training. So a file's own
preprocessor replaces the estimator's, and a file that was trained without one is not given one.
"""

import warnings

from learn.data.preprocessor import FittedPreprocessor
from learn.errors import CheckpointError
from learn.state.snapshot import Snapshot
from orca.learn._recovery import last_fit
from orca.learn._recovery.identity import preprocessor_hash
from orca.learn._spec import EstimatorSpec
from orca.learn._trainer import Trainer


def spec_after_loading(
    trainer: Trainer,
    source: str,
    saved: FittedPreprocessor | None,
    snapshot: Snapshot | None,
    *,
    is_partial: bool = False,
    replaces_model: bool = False,
) -> EstimatorSpec:
    """Returns the spec that suits a file's weights, or raises if none does. It changes nothing.

    Args:
        source: The file's path, for messages.
        saved: The file's preprocessor, if it has one.
        snapshot: What orca has recorded in the file about its training, if anything.
        is_partial: Whether the estimator keeps those of its weights that the file lacks.
        replaces_model: Whether the file's model takes the place of the creator's.
    """
    spec = trainer.spec
    if saved is not None:
        if spec.fitted is not None and preprocessor_hash(spec.fitted) == preprocessor_hash(saved):
            return spec
        if is_partial and trainer.has_learnt_weights:
            raise CheckpointError(
                f"The weights in {source} were trained with another preprocessor than this "
                "estimator's weights, so the two cannot be mixed. Load the file into a new "
                "estimator, which then takes the file's preprocessor."
            )
        return spec.with_fitted(saved)

    if spec.current_preprocessor is None:
        return spec
    was_trained = snapshot and (snapshot.global_step or last_fit.inputs_in(snapshot.metadata))
    if replaces_model or (was_trained and not is_partial):
        given = spec.preprocessor
        # A function has learnt nothing, and only the user can know whether it suits the file.
        if given is None or (isinstance(given, FittedPreprocessor) and given.function is not None):
            return spec.with_fitted(given)
        raise CheckpointError(
            f"The model in {source} was saved without a preprocessor, and this estimator's would "
            "give it other inputs than it was trained on. Load it into an estimator that is made "
            "without preprocessor=."
        )
    if spec.fitted is None:
        raise CheckpointError(
            f"{source} has no preprocessor, and this estimator cannot build its model until its "
            "own has been fitted. To start from these weights, first call fit with epochs=0 on the "
            "training rows, which only fits the preprocessor."
        )
    if spec.fitted.function is None:
        warnings.warn(
            f"{source} has no preprocessor, so this estimator keeps its own. Unless the weights "
            "were trained with the same statistics and vocabularies, call fit before you predict.",
            stacklevel=3,
        )
    return spec
