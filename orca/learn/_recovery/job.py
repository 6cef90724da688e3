"""Gathers what one call of fit trains, for comparison with a saved run."""

from dataclasses import dataclass

from learn.state.snapshot import Snapshot
from orca.learn._converted_data import ConvertedData
from orca.learn._fit_request import FitRequest
from orca.learn._recovery.identity import RunIdentity
from orca.learn._recovery.model_description import ModelDescription


@dataclass(frozen=True)
class Job:
    """A call of fit whose rows have been converted."""

    request: FitRequest
    train: ConvertedData
    validation: ConvertedData | None
    model: ModelDescription
    given_seed: int | None

    def identity(self, start_hash: str | None) -> RunIdentity:
        request = self.request
        settings = self.train.description() | self.model.settings() | {**request.settings}
        settings |= {"the seed": self.given_seed, "steps_per_epoch": request.steps_per_epoch}
        code = self.model.code(request.options) | {
            "the transform": request.columns.transform,
            "the validation data": self.validation and self.validation.description(),
        }
        return RunIdentity.of(settings, code, start_hash)

    def seed_for(self, snapshot: Snapshot) -> int:
        """Returns the seed with which the call would continue from the snapshot."""
        return snapshot.seed if self.given_seed is None else self.given_seed

    def order_for(self, snapshot: Snapshot) -> str:
        """Returns the fingerprint of the batches with which it would continue."""
        return self.train.order([self.seed_for(snapshot), self.request.steps_per_epoch])
