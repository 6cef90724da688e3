"""Tune's searchers and schedulers by name, with their arguments checked."""

import inspect
from collections.abc import Mapping
from typing import Any

from ray.tune import schedulers, search

from learn.errors import ArgumentError
from orca.automl._objective import Goal
from orca.learn import _arguments as arguments

_EPOCHS = "training_iteration"
_ALIASES = {"asha": "async_hyperband"}
_SEED_NAMES = ("seed", "random_state", "random_state_seed")
# Where the name is not that of the package.
_PACKAGES = {
    "ax": "ax-platform",
    "bayesopt": "bayesian-optimization==1.4.3",  # Tune uses a class that 2.0 dropped
    "bohb": "hpbandster ConfigSpace",
    "hebo": "HEBO",
    "pb2": "scikit-learn",
}


def searcher(given: Any, params: Any, goal: Goal, seed: int | None) -> Any:
    if isinstance(given, search.Searcher | search.SearchAlgorithm):
        return _ready("search_alg", given, params)
    name = arguments.choice("search_alg", _key(given, "random"), search.SEARCH_ALG_IMPORT)
    seeds = {} if seed is None else dict.fromkeys(_SEED_NAMES, seed % 2**32)
    own = {"metric": goal.name, "mode": goal.mode}
    made = _made("search_alg", name, search.SEARCH_ALG_IMPORT[name], seeds, params, own)
    if isinstance(made, search.Searcher):
        # No search is resumed, and some save with plain pickle, which a lambda in the space fails.
        vars(made)["save_to_dir"] = lambda *_, **__: None
    return made


def scheduler(given: Any, params: Any, goal: Goal) -> schedulers.TrialScheduler:
    if isinstance(given, schedulers.TrialScheduler):
        if given.metric is not None:
            raise ArgumentError("Make the scheduler anew without metric= and mode=: fit sets them.")
        most = getattr(given, "_max_t", None) or getattr(given, "_max_t_attr", goal.epochs)
        if most < goal.epochs and getattr(given, "_time_attr", None) == _EPOCHS:
            raise ArgumentError(
                f"The scheduler would end every trial after {most} epochs. Make it with "
                f"max_t={goal.epochs}, or lower epochs."
            )
        return _ready("scheduler", given, params)
    known = [*schedulers.SCHEDULER_IMPORT, *_ALIASES]
    name = arguments.choice("scheduler", _key(given, "fifo"), known)
    kind: Any = schedulers.SCHEDULER_IMPORT[_ALIASES.get(name, name)]
    # Tune's own limits would end every trial at 81 or 100 epochs.
    usual: dict[str, Any] = {"max_t": goal.epochs}
    own = {"metric": None, "mode": None}
    given_keys = params.keys() if isinstance(params, Mapping) else set()
    if "time_attr" in given_keys:
        usual = usual if params["time_attr"] in (_EPOCHS, "epoch") else {}
    elif not given_keys & {"grace_period", "perturbation_interval", "min_time_slice"}:
        # Some go by the clock, and would do nothing in a trial's first minute.
        interval = max(1, goal.epochs // 5)
        usual |= {"time_attr": _EPOCHS, "grace_period": 1, "perturbation_interval": interval}
    load = kind if inspect.isfunction(kind) else lambda: kind
    return _made("scheduler", name, load, usual, params, own)


def _key(given: Any, default: str) -> Any:
    return default if given is None else given.lower() if isinstance(given, str) else given


def _ready(role: str, given: Any, params: Any) -> Any:
    if params:
        raise ArgumentError(f"{role}_params goes with a name. This {role} is made already.")
    return given


def _made(
    role: str, name: str, load: Any, usual: dict[str, Any], params: Any, own: dict[str, Any]
) -> Any:
    """`params` win over the `usual` arguments, and `own` over both."""
    if not isinstance(params, Mapping | None):
        raise ArgumentError(f"{role}_params must be a dict, not {params!r}.")
    try:
        parameters = inspect.signature(kind := load()).parameters
        if not any(p.kind is p.VAR_KEYWORD for p in parameters.values()):
            for key in set(params or ()) - own.keys():
                arguments.choice(f"Each key of {role}_params for {name!r}", key, parameters)
        given = {key: value for key, value in (params or {}).items() if key not in own}
        return kind(**{k: v for k, v in (usual | own).items() if k in parameters} | given)
    except ArgumentError:
        raise
    except Exception as error:
        # Tune tells of a missing library with an assertion, whose text says to install it.
        if isinstance(error, ImportError | AttributeError) or "install" in str(error).lower():
            raise ArgumentError(
                f"{role}={name!r} needs a library that is missing, or of another version. Run "
                f"`pip install {_PACKAGES.get(name, name)}` on the driver."
            ) from error
        raise ArgumentError(f"{role}={name!r} refuses its {role}_params: {error}") from error
