"""The Params that the training stages and their models share. Each is validated when it is set."""

from __future__ import annotations

import difflib
from collections.abc import Callable, Mapping
from functools import partial
from numbers import Real
from typing import TYPE_CHECKING, Any, ClassVar, Self

from pyspark.ml.param import Param, Params, shared
from pyspark.sql import DataFrame

from learn.errors import ArgumentError
from orca.data._convert import spark_columns
from orca.data._convert.selection import check_column_name
from orca.learn import _arguments as arguments

OUTPUT_TYPES = (
    "auto",
    "values",
    "logits",
    "probabilities",
    "multilabel logits",
    "multilabel probabilities",
)

# Takes a Param's name and value, and returns the converted value or raises ArgumentError.
Converter = Callable[[str, Any], Any]


def param(name: str, doc: str, convert: Converter | None = None) -> Param[Any]:
    """Declares a Param of a stage class."""
    return Param(Params._dummy(), name, doc, partial(_convert, convert, name))


def _convert(convert: Converter | None, name: str, value: Any) -> Any:
    if value is None:
        return None
    if convert is not None:
        return convert(name, value)
    return list(value) if isinstance(value, tuple) else value  # explainParams fails on a tuple.


def as_string(name: str, value: Any) -> str:
    if not isinstance(value, str):
        raise ArgumentError(f"{name} takes a string, not {value!r}.")
    return str(value)


def _as_column_names(name: str, value: Any) -> Any:
    def entry(item: Any) -> Any:
        is_stack = isinstance(item, list | tuple)
        return [as_string(name, member) for member in item] if is_stack else as_string(name, item)

    if isinstance(value, Mapping) and value:
        return {as_string(name, key): entry(item) for key, item in value.items()}
    if isinstance(value, list | tuple) and value:
        return list(map(entry, value))
    raise ArgumentError(f"{name} takes a list of column names, not {value!r}.")


def _as_probability(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 <= float(value) <= 1:
        raise ArgumentError(f"{name} must be a number from 0 to 1, not {value!r}.")
    return float(value)


def as_dict(name: str, value: Any) -> dict[str, Any]:
    if not isinstance(value, Mapping):
        raise ArgumentError(f"{name} must be a dict, not {value!r}.")
    return dict(value)


def _as_config(name: str, value: Any) -> dict[str, Any]:
    if "batch_size" in (config := as_dict(name, value)):
        raise ArgumentError("batch_size does not belong in config. Set batchSize.")
    return config


def as_callable(name: str, value: Any) -> Any:
    if not callable(value):
        raise ArgumentError(f"{name} takes a function, not {value!r}.")
    return value


class StageParams(
    shared.HasFeaturesCol,
    shared.HasLabelCol,
    shared.HasWeightCol,
    shared.HasValidationIndicatorCol,
    shared.HasPredictionCol,
    shared.HasRawPredictionCol,
    shared.HasProbabilityCol,
):
    """The Params that a fitted model inherits. Each Param `name` gets `getName` and `setName`."""

    # Spark's shared Params are redeclared, because their converter fails on Spark 3.5 with NumPy 2.
    featuresCol = param("featuresCol", "the column that is the model's input", as_string)
    featuresCols = param(
        "featuresCols", "several columns, in place of featuresCol", _as_column_names
    )
    labelCol = param("labelCol", "the column of labels", as_string)
    labelCols = param("labelCols", "several columns, in place of labelCol", _as_column_names)
    weightCol = param("weightCol", "makes the loss sum(weight * row's loss) / rows", as_string)
    validationIndicatorCol = param(
        "validationIndicatorCol",
        "rows where it is true are validated on, not trained on",
        as_string,
    )
    predictionCol = param("predictionCol", "the predicted value or class; '' for none", as_string)
    rawPredictionCol = param("rawPredictionCol", "a classifier's margins; '' for none", as_string)
    probabilityCol = param("probabilityCol", "a classifier's probabilities; '' for none", as_string)
    outputType = param(
        "outputType",
        f"what the model returns, one of {list(OUTPUT_TYPES)}",
        partial(arguments.choice, known=OUTPUT_TYPES),
    )
    threshold = param(
        "threshold", "of two classes, 1 is predicted above this probability", _as_probability
    )
    epochs = param("epochs", "passes over the rows", arguments.count)
    batchSize = param("batchSize", "the rows of one step, on all workers together", arguments.count)
    seed = param(
        "seed",
        "decides the first weights and the order of the rows",
        lambda _, value: arguments.seed(value),
    )
    shuffle = param("shuffle", "whether each epoch has a new order; unset, it has", arguments.flag)
    config = param("config", "a dict that is given to every creator", _as_config)
    allowNan = param("allowNan", "lets NaN and infinity through to the model", arguments.flag)
    useGpu = param("useGpu", "uses a GPU in each worker, and in each Spark task", arguments.flag)

    # These Params get no setter, and `setParams` refuses them.
    _read_only_params: ClassVar[tuple[str, ...]] = ()

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        for name in dir(cls):
            if isinstance(declared := getattr(cls, name, None), Param):
                _add_accessors(cls, declared, read_only=name in cls._read_only_params)

    def __init__(self) -> None:
        super().__init__()
        self._setDefault(
            outputType="auto", threshold=0.5, epochs=1, batchSize=32, allowNan=False, useGpu=False
        )

    if TYPE_CHECKING:

        def __getattr__(self, accessor: str) -> Any: ...

    def setParams(self, **params: Any) -> Self:
        """Sets Params by name. A value of None clears the Param."""
        known = [each.name for each in self.params]
        for name in params:
            if name in self._read_only_params:
                raise ArgumentError(f"{name} was settled by fit. Set it on the estimator.")
            if name not in known:
                nearest = difflib.get_close_matches(name, known, 1)
                hint = f"Did you mean {nearest[0]!r}?" if nearest else "See explainParams()."
                raise ArgumentError(f"{type(self).__name__} has no Param {name!r}. {hint}")
        for name, value in params.items():
            if value is None:
                self.clear(self.getParam(name))
            else:
                self._set(**{name: value})
        return self

    def _value(self, name: str) -> Any:
        """Returns a Param's value, or else its default, or else None."""
        declared = self.getParam(name)
        value = self._paramMap.get(declared)
        return self._defaultParamMap.get(declared) if value is None else value


def resolve_columns(params: StageParams, singular: str, dataset: DataFrame) -> Any:
    """Returns the columns that a Param such as featuresCol, or its plural featuresCols, names.

    They are checked here, so that an error names the Param and not the estimator's argument.
    """
    plural = f"{singular}s"
    name = plural if _get(params, plural) else singular
    if name == plural and params.isSet(singular):
        raise ArgumentError(f"Both {singular} and {plural} are set. Set one of them to None.")
    if not (value := _get(params, name)):
        return None
    entries = value if name == plural else [value]
    available = spark_columns.column_names(dataset)
    for entry in entries.values() if isinstance(entries, dict) else entries:
        for column in entry if isinstance(entry, list) else [entry]:
            check_column_name(name, column, available)
    return entries


def _get(params: StageParams, name: str) -> Any:
    return getattr(params, _accessor_name("get", name))()


def _accessor_name(verb: str, name: str) -> str:
    return f"{verb}{name[0].upper()}{name[1:]}"


def _add_accessors(cls: type[StageParams], declared: Param[Any], *, read_only: bool) -> None:
    """Adds a Param's getter and setter to a class, replacing those of Spark's shared Params."""
    name = declared.name

    def getter(self: StageParams) -> Any:
        return self._value(name)

    def setter(self: StageParams, value: Any) -> StageParams:
        return self.setParams(**{name: value})

    for verb, method in (("get", getter), ("set", setter)):
        method.__name__ = _accessor_name(verb, name)
        method.__qualname__ = f"{cls.__name__}.{method.__name__}"
        method.__doc__ = f"{verb.title()}s {name}: {declared.doc}."
        inherited = getattr(cls, method.__name__, None)
        is_missing = inherited is None or inherited.__module__ == shared.__name__
        if is_missing and not (verb == "set" and read_only):
            setattr(cls, method.__name__, method)
