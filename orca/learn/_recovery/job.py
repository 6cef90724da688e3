"""Gathers what one call of fit trains, so that it can be compared with a saved run."""

from collections.abc import Callable
from dataclasses import dataclass

from learn.data.preprocessor import FittedPreprocessor, Preprocessor
from learn.state.snapshot import Snapshot
from orca.learn._converted_data import ConvertedData
from orca.learn._fit_request import FitRequest
from orca.learn._recovery.digest import digest, names_used_by
from orca.learn._recovery.identity import RunIdentity, preprocessor_hash
from orca.learn._recovery.model_description import ModelDescription


@dataclass(frozen=True, kw_only=True)
class Job:
    """One call of fit, with its data and its model. The methods need the data to be converted."""

    request: FitRequest
    train: ConvertedData
    validation: ConvertedData | None
    model: ModelDescription
    given_seed: int | None
    horovod_size: Callable[[], int]
    given_preprocessor: Preprocessor | FittedPreprocessor | None
    fits_preprocessor: bool  # whether it is this call that fits the preprocessor

    @property
    def data(self) -> list[ConvertedData]:
        """The training data, and then the validation data if there is any."""
        return [self.train] if self.validation is None else [self.train, self.validation]

    @property
    def learnt_preprocessor(self) -> FittedPreprocessor | None:
        """The fitted preprocessor that encodes the rows, or None if there is none or a function."""
        fitted = self.train.preprocessor
        return fitted if fitted is not None and fitted.function is None else None

    def identity(self, start_hash: str | None) -> RunIdentity:
        """`start_hash` is a hash of the first weights, or None if the creators make them."""
        request = self.request
        settings = {
            **self.train.identity_settings(),
            **self.model.identity_settings(),
            **request.identity_settings,
            "the seed": self.given_seed,
            "steps_per_epoch": request.steps_per_epoch,
        }
        code = self.model.identity_code(request.options) | {
            "the transform": request.columns.transform,
            "the validation data": self.validation and self.validation.identity_settings(),
        }
        # The driver describes a rate of `lr * hvd.size()` as `lr`, since it sees one worker.
        if (size := self.horovod_size()) > 1 and "size" in names_used_by(list(code.values())):
            code["the number of workers, which the code may read with hvd.size()"] = size
        if (fitted := self.train.preprocessor) is not None and fitted.function is not None:
            settings["the preprocessor"] = "a function"
            code["the preprocessor's code"] = fitted.function
        elif fitted is not None:
            given = self.given_preprocessor
            settings["the preprocessor"] = repr(given) if isinstance(given, Preprocessor) else ""
            if not self.fits_preprocessor:  # It has learnt from other rows, as loaded weights have.
                start_hash = digest((start_hash, preprocessor_hash(fitted)))
        return RunIdentity.of(settings, code, start_hash)

    def seed_for(self, snapshot: Snapshot) -> int:
        """Returns the seed with which this call would continue from the snapshot."""
        return snapshot.seed if self.given_seed is None else self.given_seed

    def order_fingerprint(self, snapshot: Snapshot) -> str:
        """Returns the fingerprint of the batches with which it would continue from the snapshot."""
        return self.train.order_fingerprint(self.seed_for(snapshot), self.request.steps_per_epoch)
