"""The stages' Params, each checked when it is set."""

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
from orca.ml._head import OUTPUT_TYPES

Check = Callable[[str, Any], Any]  # of a Param's name and value


def param(name: str, doc: str, check: Check | None = None) -> Param[Any]:
    return Param(Params._dummy(), name, doc, partial(_checked, check, name))


def _checked(check: Check | None, name: str, value: Any) -> Any:
    if value is None:
        return None
    if check is not None:
        return check(name, value)
    return list(value) if isinstance(value, tuple) else value  # explainParams fails on a tuple


def text(name: str, value: Any) -> str:
    if not isinstance(value, str):
        raise ArgumentError(f"{name} takes a string, not {value!r}.")
    return str(value)


def _names(name: str, value: Any) -> Any:
    def entry(item: Any) -> Any:
        is_stack = isinstance(item, list | tuple)
        return [text(name, member) for member in item] if is_stack else text(name, item)

    if isinstance(value, Mapping) and value:
        return {text(name, key): entry(item) for key, item in value.items()}
    if isinstance(value, list | tuple) and value:
        return list(map(entry, value))
    raise ArgumentError(f"{name} takes a list of column names, not {value!r}.")


def _chance(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 <= float(value) <= 1:
        raise ArgumentError(f"{name} must be a number from 0 to 1, not {value!r}.")
    return float(value)


def mapping(name: str, value: Any) -> dict[str, Any]:
    if not isinstance(value, Mapping):
        raise ArgumentError(f"{name} must be a dict, not {value!r}.")
    return dict(value)


def _config(name: str, value: Any) -> dict[str, Any]:
    if "batch_size" in (config := mapping(name, value)):
        raise ArgumentError("batch_size does not belong in config. Set batchSize.")
    return config


def function(name: str, value: Any) -> Any:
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
    """Those of an estimator that its model keeps. Each `name` has `getName` and `setName`."""

    # Spark's own are declared again, since their check fails on Spark 3.5 with NumPy 2.
    featuresCol = param("featuresCol", "the column that is the model's input", text)
    featuresCols = param("featuresCols", "several columns, in place of featuresCol", _names)
    labelCol = param("labelCol", "the column of labels", text)
    labelCols = param("labelCols", "several columns, in place of labelCol", _names)
    weightCol = param("weightCol", "makes the loss sum(weight * row's loss) / rows", text)
    validationIndicatorCol = param(
        "validationIndicatorCol", "rows where it is true are validated on, not trained on", text
    )
    predictionCol = param("predictionCol", "the predicted value or class; '' for none", text)
    rawPredictionCol = param("rawPredictionCol", "a classifier's margins; '' for none", text)
    probabilityCol = param("probabilityCol", "a classifier's probabilities; '' for none", text)
    outputType = param(
        "outputType",
        f"what the model returns, one of {list(OUTPUT_TYPES)}",
        partial(arguments.choice, known=OUTPUT_TYPES),
    )
    threshold = param("threshold", "of two classes, 1 is predicted above this probability", _chance)
    epochs = param("epochs", "passes over the rows", arguments.count)
    batchSize = param("batchSize", "the rows of one step, on all workers together", arguments.count)
    seed = param(
        "seed",
        "decides the first weights and the order of the rows",
        lambda _, value: arguments.seed(value),
    )
    shuffle = param("shuffle", "whether each epoch has a new order; unset, it has", arguments.flag)
    config = param("config", "a dict that is given to every creator", _config)
    allowNan = param("allowNan", "lets NaN and infinity through to the model", arguments.flag)
    useGpu = param("useGpu", "uses a GPU in each worker, and in each Spark task", arguments.flag)

    # Those that are pickled when the stage is saved. The rest is JSON, as in any stage.
    _pickled: ClassVar[tuple[str, ...]] = ("config",)
    # Those that have no setter.
    _fixed: ClassVar[tuple[str, ...]] = ()

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        for name in dir(cls):
            if isinstance(declared := getattr(cls, name, None), Param):
                _add_accessors(cls, declared)

    def __init__(self) -> None:
        super().__init__()
        self._setDefault(
            outputType="auto", threshold=0.5, epochs=1, batchSize=32, allowNan=False, useGpu=False
        )

    if TYPE_CHECKING:

        def __getattr__(self, accessor: str) -> Any: ...

    def setParams(self, **params: Any) -> Self:
        """Sets Params by name. None clears one."""
        known = [each.name for each in self.params]
        for name in params:
            if name in self._fixed:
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
        """None for one that has neither a value nor a default."""
        own = self.getParam(name)
        value = self._paramMap.get(own)
        return self._defaultParamMap.get(own) if value is None else value

    def _columns(self, single: str, dataset: DataFrame) -> Any:
        """Those that the Param `single` or its plural names, checked under the Param's own name."""
        name = f"{single}s" if self._value(f"{single}s") else single
        if name != single and self.isSet(single):
            raise ArgumentError(f"Both {single} and {name} are set. Set one of them to None.")
        if not (given := self._value(name)):
            return None
        entries = given if name != single else [given]
        available = spark_columns.column_names(dataset)
        for entry in entries.values() if isinstance(entries, dict) else entries:
            for column in entry if isinstance(entry, list) else [entry]:
                check_column_name(name, column, available)
        return entries


def _add_accessors(cls: type[StageParams], declared: Param[Any]) -> None:
    name = declared.name

    def getter(self: StageParams) -> Any:
        return self._value(name)

    def setter(self: StageParams, value: Any) -> StageParams:
        return self.setParams(**{name: value})

    for verb, method in (("get", getter), ("set", setter)):
        method.__name__ = f"{verb}{name[0].upper()}{name[1:]}"
        method.__qualname__ = f"{cls.__name__}.{method.__name__}"
        method.__doc__ = f"{verb.title()}s {name}: {declared.doc}."
        inherited = getattr(cls, method.__name__, None)
        is_missing = inherited is None or inherited.__module__ == shared.__name__
        if is_missing and not (verb == "set" and name in cls._fixed):
            setattr(cls, method.__name__, method)
