"""Finds out what the user's own loss does with its arguments, by tracing it on fixed shapes.

The step's own graph cannot tell, since it leaves the number of rows open. Nothing is computed.
"""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

# Stands for the number of rows. No other axis is likely to have this length.
_ROWS = 1009
_OPEN_AXIS = 7
# These operations pass their first input's values on unchanged.
KEEPS_VALUES = ("Cast", "ExpandDims", "Identity", "Reshape", "Squeeze")


@dataclass(frozen=True)
class LossFacts:
    # Whether it combines shapes such as (rows,) and (rows, 1) into (rows, rows) by accident.
    broadcasts: bool = False
    # What turns the outputs into probabilities, if it takes them as logits.
    activation: Callable[[tf.Tensor], tf.Tensor] | None = None


@tf.autograph.experimental.do_not_convert
def inspect_loss(function: Callable[..., Any], labels: Any, outputs: Any) -> LossFacts:
    """Traces `function(labels, outputs)`. Nothing is known of one that cannot be traced."""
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
    given, made = graph.inputs[:split], graph.inputs[split:end]
    return LossFacts(
        _broadcasts(graph, given, made), _activation(made[0]) if len(made) == 1 else None
    )


def _fixed_spec(tensor: tf.Tensor) -> tf.TensorSpec:
    return tf.TensorSpec([_ROWS, *(size or _OPEN_AXIS for size in tensor.shape[1:])], tensor.dtype)


def _broadcasts(graph: tf.Graph, labels: list[tf.Tensor], outputs: list[tf.Tensor]) -> bool:
    """Tensors made from the same things may meet so, since ranking losses compare all pairs."""
    sources = {tensor.name: {"labels"} for tensor in labels}
    sources |= {tensor.name: {"outputs"} for tensor in outputs}
    for operation in graph.get_operations():
        known = [tensor for tensor in operation.inputs if tensor.name in sources]
        if not known:
            continue
        if any(_shape(result).count(_ROWS) > 1 for result in operation.outputs) and any(
            sources[a.name] != sources[b.name] and _are_out_of_line(_shape(a), _shape(b))
            for a, b in itertools.combinations(known, 2)
        ):
            return True
        combined = {source for tensor in known for source in sources[tensor.name]}
        sources |= {result.name: combined for result in operation.outputs}
    return False


def _are_out_of_line(first: list[int], second: list[int]) -> bool:
    has_rows = first[:1] == second[:1] == [_ROWS]
    is_alike = [n for n in first if n != 1] == [n for n in second if n != 1]
    return has_rows and is_alike and len(first) != len(second)


def _shape(tensor: tf.Tensor) -> list[int]:
    return [] if tensor.shape.rank is None else tensor.shape.as_list()


def _activation(output: tf.Tensor) -> Callable[[tf.Tensor], tf.Tensor] | None:
    for operation in output.consumers():
        # tf.nn.sigmoid_cross_entropy_with_logits has no operation of its own, only this scope.
        if operation.type == "Sigmoid" or "logistic_loss" in operation.name:
            return tf.sigmoid
        if "Softmax" in operation.type:
            return tf.nn.softmax
        if operation.type in KEEPS_VALUES and (found := _activation(operation.outputs[0])):
            return found
    return None
