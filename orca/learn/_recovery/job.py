"""Gathers what one call of fit trains, so that it can be compared with a saved run."""

from dataclasses import dataclass

from learn.state.snapshot import Snapshot
from orca.learn._converted_data import ConvertedData
from orca.learn._fit_request import FitRequest
from orca.learn._recovery.identity import RunIdentity
from orca.learn._recovery.model_description import ModelDescription


@dataclass(frozen=True, kw_only=True)
class Job:
    """One call of fit, with its data and its model. The methods need the data to be converted."""

    request: FitRequest
    train: ConvertedData
    validation: ConvertedData | None
    model: ModelDescription
    given_seed: int | None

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
        return RunIdentity.of(settings, code, start_hash)

    def seed_for(self, snapshot: Snapshot) -> int:
        """Returns the seed with which this call would continue from the snapshot."""
        return snapshot.seed if self.given_seed is None else self.given_seed

    def order_fingerprint(self, snapshot: Snapshot) -> str:
        """Returns the fingerprint of the batches with which it would continue from the snapshot."""
        return self.train.order_fingerprint(self.seed_for(snapshot), self.request.steps_per_epoch)
