"""Finds out what the user's own loss does with its arguments, by tracing it on fixed shapes.

The step's own graph cannot show that, since it leaves the number of rows open. The trace is only
read, and never run.
"""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

# The number of rows in the trace. No other axis is likely to have this length.
_ROWS = 1009
_OPEN_AXIS = 7  # the length for any other axis whose size is unknown
# These operations pass their first input's values on unchanged.
VALUE_PRESERVING_OPS = ("Cast", "ExpandDims", "Identity", "Reshape", "Squeeze")


@dataclass(frozen=True)
class LossFacts:
    """What is known about a loss function."""

    # Whether the loss combines shapes such as (rows,) and (rows, 1) into (rows, rows) by accident.
    broadcasts: bool = False
    # If the loss takes the outputs as logits, the function that turns them into probabilities.
    activation: Callable[[tf.Tensor], tf.Tensor] | None = None


@tf.autograph.experimental.do_not_convert
def inspect_loss(function: Callable[..., Any], labels: Any, outputs: Any) -> LossFacts:
    """Traces `function(labels, outputs)`. If that fails, it returns the default facts."""
    was_eager = tf.config.functions_run_eagerly()
    tf.config.run_functions_eagerly(True)  # so that a tf.function inside it is traced in line
    try:
        specs = tf.nest.map_structure(_fixed_spec, (labels, outputs))
        graph = tf.function(function).get_concrete_function(*specs).graph
    except Exception:  # It may need NumPy or a mask. A real mistake shows in the step itself.
        return LossFacts()
    finally:
        tf.config.run_functions_eagerly(was_eager)
    split, end = len(tf.nest.flatten(labels)), len(tf.nest.flatten(specs))
    label_inputs, output_inputs = graph.inputs[:split], graph.inputs[split:end]
    return LossFacts(
        _broadcasts(graph, label_inputs, output_inputs),
        _activation(output_inputs[0]) if len(output_inputs) == 1 else None,
    )


def _fixed_spec(tensor: tf.Tensor) -> tf.TensorSpec:
    return tf.TensorSpec([_ROWS, *(size or _OPEN_AXIS for size in tensor.shape[1:])], tensor.dtype)


def _broadcasts(graph: tf.Graph, labels: list[tf.Tensor], outputs: list[tf.Tensor]) -> bool:
    """Returns whether the graph broadcasts labels against outputs into a (rows, rows) matrix.

    Two tensors that derive from the same arguments may meet in that way, because ranking losses
    compare all pairs of rows on purpose.
    """
    sources = {tensor.name: {"labels"} for tensor in labels}
    sources |= {tensor.name: {"outputs"} for tensor in outputs}
    for operation in graph.get_operations():
        known = [tensor for tensor in operation.inputs if tensor.name in sources]
        if not known:
            continue
        if any(_shape(result).count(_ROWS) > 1 for result in operation.outputs) and any(
            sources[a.name] != sources[b.name] and _are_misaligned(_shape(a), _shape(b))
            for a, b in itertools.combinations(known, 2)
        ):
            return True
        combined = {source for tensor in known for source in sources[tensor.name]}
        sources |= {result.name: combined for result in operation.outputs}
    return False


def _are_misaligned(first: list[int], second: list[int]) -> bool:
    """Returns whether two shapes differ only by axes of size 1, as (rows,) and (rows, 1) do."""
    has_rows = first[:1] == second[:1] == [_ROWS]
    is_alike = [n for n in first if n != 1] == [n for n in second if n != 1]
    return has_rows and is_alike and len(first) != len(second)


def _shape(tensor: tf.Tensor) -> list[int]:
    return [] if tensor.shape.rank is None else tensor.shape.as_list()


def _activation(output: tf.Tensor) -> Callable[[tf.Tensor], tf.Tensor] | None:
    """Returns the sigmoid or softmax that the loss applies to the model's output, if any."""
    for operation in output.consumers():
        # tf.nn.sigmoid_cross_entropy_with_logits has no operation of its own, only this scope.
        if operation.type == "Sigmoid" or "logistic_loss" in operation.name:
            return tf.sigmoid
        if "Softmax" in operation.type:
            return tf.nn.softmax
        if operation.type in VALUE_PRESERVING_OPS and (
            activation := _activation(operation.outputs[0])
        ):
            return activation
    return None
