"""Creates Tune's searchers and schedulers from their names, and validates their arguments."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

from ray.tune import schedulers, search

from learn.errors import ArgumentError
from orca.automl._objective import Objective
from orca.learn import _arguments as arguments

# Tune counts a trial's results under this key, and a trial reports one result per epoch.
_EPOCHS_ATTR = "training_iteration"
_SCHEDULER_ALIASES = {"asha": "async_hyperband"}
# Each searcher takes its seed under one of these names.
_SEED_PARAMETERS = ("seed", "random_state", "random_state_seed")
# What to install for the algorithms whose name is not also the name of their package.
_PACKAGES = {
    "ax": "ax-platform",
    "bayesopt": "bayesian-optimization==1.4.3",  # Tune uses a class that version 2.0 removed.
    "bohb": "hpbandster ConfigSpace",
    "hebo": "HEBO",
    "pb2": "scikit-learn",
}


def make_searcher(search_alg: Any, params: Any, objective: Objective, seed: int | None) -> Any:
    """Returns the searcher for the arguments `search_alg` and `search_alg_params`."""
    if isinstance(search_alg, search.Searcher | search.SearchAlgorithm):
        _refuse_params("search_alg", params)
        return search_alg
    name = arguments.choice("search_alg", _lower(search_alg, "random"), search.SEARCH_ALG_IMPORT)
    searcher = _instantiate(
        "search_alg",
        name,
        search.SEARCH_ALG_IMPORT[name],
        defaults={} if seed is None else dict.fromkeys(_SEED_PARAMETERS, seed % 2**32),
        params=params,
        fixed={"metric": objective.name, "mode": objective.mode},
    )
    if isinstance(searcher, search.Searcher):
        # A search is never resumed, so the searcher's state need not be saved. Some searchers save
        # it with plain pickle, which fails if the search space holds a lambda.
        vars(searcher)["save_to_dir"] = lambda *_, **__: None
    return searcher


def make_scheduler(scheduler: Any, params: Any, objective: Objective) -> schedulers.TrialScheduler:
    """Returns the scheduler for the arguments `scheduler` and `scheduler_params`."""
    if isinstance(scheduler, schedulers.TrialScheduler):
        _check_scheduler(scheduler, objective.epochs)
        _refuse_params("scheduler", params)
        return scheduler
    names = [*schedulers.SCHEDULER_IMPORT, *_SCHEDULER_ALIASES]
    name = arguments.choice("scheduler", _lower(scheduler, "fifo"), names)
    # An entry of Tune's table is either the class or a function that imports it.
    entry: Any = schedulers.SCHEDULER_IMPORT[_SCHEDULER_ALIASES.get(name, name)]
    return _instantiate(
        "scheduler",
        name,
        entry if inspect.isfunction(entry) else lambda: entry,
        defaults=_scheduler_defaults(params if isinstance(params, Mapping) else {}, objective),
        params=params,
        fixed={"metric": None, "mode": None},  # tune.run sets both.
    )


def _check_scheduler(scheduler: schedulers.TrialScheduler, epochs: int) -> None:
    if scheduler.metric is not None:
        raise ArgumentError(
            "The scheduler already has a metric, but fit sets that itself. Create the scheduler "
            "without metric= and mode=."
        )
    max_t = getattr(scheduler, "_max_t", None) or getattr(scheduler, "_max_t_attr", epochs)
    if max_t < epochs and getattr(scheduler, "_time_attr", None) == _EPOCHS_ATTR:
        raise ArgumentError(
            f"The scheduler would end every trial after {max_t} epochs. Make it with "
            f"max_t={epochs}, or lower epochs."
        )


def _scheduler_defaults(params: Mapping[str, Any], objective: Objective) -> dict[str, Any]:
    """Returns defaults that make a scheduler count epochs, unless `params` choose another unit."""
    # Tune's own default would end every trial after 81 or 100 epochs.
    defaults: dict[str, Any] = {"max_t": objective.epochs}
    if "time_attr" in params:
        return defaults if params["time_attr"] in (_EPOCHS_ATTR, "epoch") else {}
    if params.keys() & {"grace_period", "perturbation_interval", "min_time_slice"}:
        return defaults
    # Some schedulers count seconds by default, and would do nothing in a trial's first minute.
    interval = max(1, objective.epochs // 5)
    return defaults | {
        "time_attr": _EPOCHS_ATTR,
        "grace_period": 1,
        "perturbation_interval": interval,
    }


def _lower(name: Any, default: str) -> Any:
    if name is None:
        return default
    return name.lower() if isinstance(name, str) else name


def _refuse_params(argument: str, params: Any) -> None:
    if params:
        raise ArgumentError(
            f"{argument}_params cannot be applied, because {argument}= is not a name. "
            "Pass those settings to the object's constructor."
        )


def _instantiate(
    argument: str,
    name: str,
    import_class: Callable[[], Any],
    *,
    defaults: dict[str, Any],
    params: Any,
    fixed: dict[str, Any],
) -> Any:
    """Creates an algorithm. The user's `params` override `defaults`, and `fixed` overrides both.

    Entries of `defaults` and `fixed` that the class does not take are left out.
    """
    if not isinstance(params, Mapping | None):
        raise ArgumentError(f"{argument}_params must be a dict, not {params!r}.")
    params = {key: value for key, value in (params or {}).items() if key not in fixed}
    try:
        algorithm_class = import_class()
        signature = inspect.signature(algorithm_class).parameters
        if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in signature.values()):
            for key in params:
                arguments.choice(f"Each key of {argument}_params for {name!r}", key, signature)
        presets = {key: value for key, value in (defaults | fixed).items() if key in signature}
        return algorithm_class(**presets | params)
    except ArgumentError:
        raise
    except Exception as error:
        # Tune reports a missing library with an assertion whose message says to install it.
        if isinstance(error, ImportError | AttributeError) or "install" in str(error).lower():
            raise ArgumentError(
                f"{argument}={name!r} needs a library that is missing or has the wrong version. "
                f"Run `pip install {_PACKAGES.get(name, name)}` on the driver."
            ) from error
        raise ArgumentError(
            f"{argument}={name!r} refuses its {argument}_params: {error}"
        ) from error
