"""The op `convolution_call`: XLA's four custom calls into a DNN library, and what each means in plain HLO.

Every call describes the forward convolution y = x * w. Its result has the type of its operands, or of
their sums once accumulation is widened.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from transfer.element_type import ElementType
from transfer.shape import Shape
from xla_backend.hlo import ops
from xla_backend.hlo.ir import Instruction

FORWARD = "__cudnn$convForward"
BACKWARD_INPUT = "__cudnn$convBackwardInput"
BACKWARD_FILTER = "__cudnn$convBackwardFilter"
BIAS_ACTIVATION_FORWARD = "__cudnn$convBiasActivationForward"

_ROLES = {FORWARD: "xwy", BACKWARD_INPUT: "ywx", BACKWARD_FILTER: "xyw", BIAS_ACTIVATION_FORWARD: "xwy"}
_DIMENSION_NAMES = {
    "input": ("batch", "feature"),
    "kernel": ("output_feature", "input_feature"),
    "output": ("batch", "feature"),
}


@dataclass(frozen=True, kw_only=True)
class ConvolutionConfig:
    """All that a call says about its convolution, besides its arrays.

    An order lists an array's dimensions as (batch, feature, *spatial), and w's as (output, input, *spatial).
    The fused call gives `activation(result_scale * y + bias + side_input_scale * side_input)`, rounded
    from left to right. The bias, a vector, and the side input follow x and w, where they are present.
    """

    x_order: tuple[int, ...]
    w_order: tuple[int, ...]
    y_order: tuple[int, ...]
    strides: tuple[int, ...]
    padding: tuple[tuple[int, int], ...]
    dilations: tuple[int, ...]
    groups: int
    is_flipped: bool = False
    precision: str = "DEFAULT"
    algorithm: str | None = None
    result_scale: float = 1.0
    has_bias: bool = False
    side_input_scale: float | None = None
    activation: str = "identity"
    coefficient: float = 0.0

    def __str__(self) -> str:
        values = {field: getattr(self, field.name) for field in dataclasses.fields(self)}
        shown = (f"{field.name}={value}" for field, value in values.items() if value != field.default)
        return "{" + " ".join(text.replace(" ", "") for text in shown) + "}"

    def order(self, role: str) -> tuple[int, ...]:
        return getattr(self, f"{role}_order")


def make_call(
    target: str, operands: Sequence[Instruction], result: Shape, config: ConvolutionConfig
) -> Instruction:
    attributes = {"call_target_name": target, "convolution": config}
    return Instruction("convolution_call", Shape.tuple_of([result]), operands, attributes)


def changed(
    call: Instruction,
    operands: Sequence[Instruction] | None = None,
    dimensions: Sequence[int] | None = None,
    **fields: Any,
) -> Instruction:
    """The call on other operands, with a result of other dimensions, or with other fields in its config."""
    config = dataclasses.replace(call.attributes.convolution, **fields)
    result = Shape(result_type(call), tuple(dimensions or call.result_dimensions))
    return make_call(call.name, operands or call.operands, result, config).changed(location=call.location)


def result_type(call: Instruction) -> ElementType:
    return call.shape.tuple_shapes[0].element_type


def roles(call: Instruction) -> str:
    """Which of x, w and y the first two operands and the result are."""
    return _ROLES[call.name]


def sizes(call: Instruction) -> dict[str, tuple[int, ...]]:
    """The dimensions of x, w and y, in the sequence of their orders."""
    shapes = call.operands[0].shape, call.operands[1].shape, call.shape.tuple_shapes[0]
    return {
        role: tuple(shape.dimensions[axis] for axis in call.attributes.convolution.order(role))
        for role, shape in zip(roles(call), shapes, strict=True)
    }


def output_places(call: Instruction, padding: Sequence[tuple[int, int]]) -> tuple[int, ...]:
    """The spatial dimensions that y would have with this padding."""
    config = call.attributes.convolution
    size = sizes(call)
    ones = [1] * len(padding)
    steps = config.strides, padding, ones, config.dilations
    return tuple(map(ops.window_count, size["x"][2:], size["w"][2:], *steps))


def regrouped(kernel: Instruction, source: int, destination: int, groups: int) -> Instruction:
    """The kernel with its groups moved from the outer part of one dimension to that of another."""
    if groups == 1:
        return kernel
    split, joined = list(kernel.dimensions), list(kernel.dimensions)
    split[source : source + 1] = groups, split[source] // groups
    joined[source] //= groups
    joined[destination] *= groups
    permutation = [axis for axis in range(len(split)) if axis != source]
    permutation.insert(destination, source)
    return ops.reshape(ops.transpose(ops.reshape(kernel, split), permutation), joined)


# Meaning


def _times(x: Instruction, factor: float) -> Instruction:
    return x if factor == 1 else ops.elementwise("multiply", x, factor)


def _sigmoid(x: Instruction) -> Instruction:
    exponential = ops.elementwise("exponential", ops.elementwise("negate", x))
    return ops.elementwise("divide", 1, ops.elementwise("add", 1, exponential))


def _elu(x: Instruction, coefficient: float) -> Instruction:
    is_positive = ops.compare(x, "GT", 0)
    below = ops.elementwise("exponential_minus_one", ops.select(is_positive, 0, x))
    return ops.select(is_positive, x, _times(below, coefficient))


ACTIVATIONS: dict[str, Callable[[Instruction, float], Instruction]] = {
    "clipped_relu": lambda x, top: ops.elementwise("minimum", ops.elementwise("maximum", x, 0), top),
    "elu": _elu,
    "swish": lambda x, slope: ops.elementwise("multiply", x, _sigmoid(_times(x, slope))),
    "sigmoid": lambda x, _: _sigmoid(x),
    "relu": lambda x, _: ops.elementwise("maximum", x, 0),
    "tanh": lambda x, _: ops.elementwise("tanh", x),
    "identity": lambda x, _: x,
}
"""Each activation, as JAX spells it. One that contains another comes before it."""


def finish(config: ConvolutionConfig, y: Instruction, extras: Sequence[Instruction]) -> Instruction:
    """The call's result, from its sums and the operands after the first two."""
    terms = [_times(y, config.result_scale)]
    if config.has_bias:
        terms.append(ops.broadcast(extras[0], y.dimensions, [config.y_order[1]]))
    if config.side_input_scale is not None:
        terms.append(_times(extras[-1], config.side_input_scale))
    total = functools.reduce(functools.partial(ops.elementwise, "add"), terms)
    return ACTIVATIONS[config.activation](total, config.coefficient)


def _convolution(
    call: Instruction,
    lhs: Instruction,
    rhs: Instruction,
    orders: Sequence[Sequence[int]],
    **attributes: Any,
) -> Instruction:
    """A `convolution` whose input, kernel and output have these orders. Steps and groups default to 1."""
    config = call.attributes.convolution
    ones = (1,) * len(config.strides)
    defaults: dict[str, Any] = dict.fromkeys(("window_strides", "lhs_dilation", "rhs_dilation"), ones)
    defaults |= {"feature_group_count": 1, "batch_group_count": 1, "precision": config.precision}
    for (array, names), order in zip(_DIMENSION_NAMES.items(), orders, strict=True):
        defaults |= {f"{array}_{name}_dimension": axis for name, axis in zip(names, order, strict=False)}
        defaults[f"{array}_spatial_dimensions"] = tuple(order[2:])
    return ops.convolution(lhs, rhs, defaults | attributes, result_type(call))


def swapped(order: Sequence[int]) -> tuple[int, ...]:
    """The order with its first two dimensions exchanged, as batch and feature are in a gradient."""
    return (order[1], order[0], *order[2:])


def decompose(call: Instruction, operands: Sequence[Instruction]) -> Instruction:
    """The call's result on these operands, as a `convolution` and elementwise ops."""
    config = call.attributes.convolution
    size = sizes(call)
    first, second, *extras = operands
    x_order, w_order, y_order = map(config.order, "xwy")
    reach = [(taps - 1) * step for taps, step in zip(size["w"][2:], config.dilations, strict=True)]
    # The padding after which the last window ends.
    exact = [
        (low, (outputs - 1) * stride + span + 1 - inputs - low)
        for (low, _), outputs, stride, span, inputs in zip(
            config.padding, size["y"][2:], config.strides, reach, size["x"][2:], strict=True
        )
    ]
    if call.name == BACKWARD_INPUT:
        kernel = second if config.is_flipped else ops.reverse(second, sorted(w_order[2:]))
        return _convolution(
            call,
            first,
            regrouped(kernel, w_order[0], w_order[1], config.groups),
            [y_order, swapped(w_order), x_order],
            padding=tuple((span - low, span - high) for span, (low, high) in zip(reach, exact, strict=True)),
            lhs_dilation=config.strides,
            rhs_dilation=config.dilations,
            feature_group_count=config.groups,
        )
    flipped = sorted(w_order[2:]) if config.is_flipped else ()
    if call.name == BACKWARD_FILTER:
        gradient = _convolution(
            call,
            first,
            second,
            [swapped(x_order), swapped(y_order), swapped(w_order)],
            padding=tuple(exact),
            window_strides=config.dilations,
            rhs_dilation=config.strides,
            batch_group_count=config.groups,
        )
        return ops.reverse(gradient, flipped)
    y = _convolution(
        call,
        first,
        ops.reverse(second, flipped),
        [x_order, w_order, y_order],
        padding=config.padding,
        window_strides=config.strides,
        rhs_dilation=config.dilations,
        feature_group_count=config.groups,
    )
    return finish(config, y, extras)
