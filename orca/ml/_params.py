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
from learn.prediction.scores import OUTPUT_KINDS
from learn.preprocessing.function import as_preprocessor
from orca.data._convert import spark_columns
from orca.data._convert.selection import check_column_name
from orca.learn import _arguments as arguments
from ray_context.tracebacks import short_tracebacks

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
        raise ArgumentError("batch_size does not belong in config. Set the Param batchSize.")
    return config


def checked_preprocessor(name: str, value: Any) -> Any:
    as_preprocessor(value)
    return value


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
        "featuresCols", "a list of feature columns, instead of featuresCol", _as_column_names
    )
    labelCol = param("labelCol", "the column of labels", as_string)
    labelCols = param("labelCols", "a list of label columns, instead of labelCol", _as_column_names)
    weightCol = param(
        "weightCol", "the column of weights, each of which multiplies its row's loss", as_string
    )
    validationIndicatorCol = param(
        "validationIndicatorCol",
        "a boolean column that is true for validation rows, and false for training rows",
        as_string,
    )
    predictionCol = param(
        "predictionCol",
        "the column for the predicted value or class, or '' to leave it out",
        as_string,
    )
    rawPredictionCol = param(
        "rawPredictionCol",
        "the column for a classifier's raw scores, or '' to leave it out",
        as_string,
    )
    probabilityCol = param(
        "probabilityCol",
        "the column for a classifier's probabilities, or '' to leave it out",
        as_string,
    )
    outputType = param(
        "outputType",
        f"what the model returns, one of {list(OUTPUT_TYPES)}",
        partial(arguments.choice, known=OUTPUT_TYPES),
    )
    output = param(
        "output",
        "what a classifier's predictionCol holds: 'probability', or 'class', which gives text "
        "labels back as text; unset, it holds the number of the class",
        partial(arguments.choice, known=OUTPUT_KINDS),
    )
    threshold = param(
        "threshold",
        "the probability above which a binary classifier predicts class 1",
        _as_probability,
    )
    epochs = param("epochs", "the number of passes over the training rows", arguments.count)
    batchSize = param(
        "batchSize", "the number of rows in one step, on all workers together", arguments.count
    )
    seed = param(
        "seed",
        "the seed of the initial weights and of the order of the rows",
        lambda _, value: arguments.seed(value),
    )
    shuffle = param(
        "shuffle", "whether each epoch shuffles the rows, as it does by default", arguments.flag
    )
    config = param("config", "a dict that is given to every creator", _as_config)
    allowNan = param("allowNan", "whether NaN and infinity may reach the model", arguments.flag)
    useGpu = param("useGpu", "whether each worker and each Spark task uses a GPU", arguments.flag)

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

    @short_tracebacks
    def setParams(self, **params: Any) -> Self:
        """Sets Params by name. A value of None clears the Param."""
        known = [each.name for each in self.params]
        for name in params:
            if name in self._read_only_params:
                raise ArgumentError(
                    f"{name} was settled by fit, so a fitted model cannot change it. Set it on the "
                    "estimator, and fit again."
                )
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
