"""States convolutions as problems: a DNN call with its algorithm, and any other as a general product."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from codegen.tensor.convolution import Convolution, Geometry, Loader
from codegen.tensor.expression import Expression
from codegen.tensor.index import Axis
from codegen.tensor.problems import Store
from xla_backend.hlo import convolution_calls as calls
from xla_backend.hlo import ops
from xla_backend.hlo.ir import Instruction
from xla_backend.lowering import elements, types
from xla_backend.lowering.elements import Elements, Point, arranged
from xla_backend.lowering.products import Terms, formats_of, keeps_subnormals


def geometry_of(call: Instruction) -> Geometry:
    config = call.attributes.convolution
    return Geometry.of(
        calls.roles(call)[2],
        calls.sizes(call),
        strides=config.strides,
        dilations=config.dilations,
        padding=config.padding,
        groups=config.groups,
        is_flipped=config.is_flipped,
    )


def call_problem(
    call: Instruction, values: Elements, stores: Callable[[Point, Expression], Sequence[Store]]
) -> Convolution:
    """A call as a problem. `stores(point, value)` is what the fusion writes for one value of its result."""
    config = call.attributes.convolution
    (shape,) = call.shape.tuple_shapes
    *operand_orders, result_order = map(config.order, calls.roles(call))
    sums = ops.parameter(shape)
    result = calls.finish(config, sums, call.operands[2:])

    def loader(operand: Instruction, order: Sequence[int]) -> Loader:
        return lambda point: values.at(operand, arranged(point, order))

    def epilogue(point: Point, total: Expression) -> Sequence[Store]:
        point = arranged(point, result_order)
        return stores(point, Elements({**values.sources, sums: elements.fixed(total)}).at(result, point))

    source, weight = map(loader, call.operands, operand_orders)
    return Convolution(
        geometry=geometry_of(call),
        type=types.register_type(shape.element_type),
        source=source,
        weight=weight,
        epilogue=epilogue,
        algorithm=config.algorithm or "implicit_gemm",
        formats=formats_of(call),
        keeps_subnormals=keeps_subnormals(call),
    )


def general_terms(hero: Instruction, values: Elements) -> Terms:
    """A `convolution` as a product over its windows."""
    attributes = hero.attributes
    lhs, rhs = hero.operands
    group = Axis(attributes.feature_group_count * attributes.batch_group_count)
    image = Axis(hero.dimensions[attributes.output_batch_dimension])
    channel = Axis(rhs.dimensions[attributes.kernel_input_feature_dimension])
    feature = Axis(rhs.dimensions[attributes.kernel_output_feature_dimension] // group.extent)
    places = [Axis(hero.dimensions[axis]) for axis in attributes.output_spatial_dimensions]
    taps = [Axis(rhs.dimensions[axis]) for axis in attributes.kernel_spatial_dimensions]
    input_order, kernel_order, output_order = hero.attributes.convolution_orders
    steps = attributes.window_strides, attributes.rhs_dilation, attributes.padding
    window = [
        place.index * stride + tap.index * dilation - padding[0]
        for place, tap, stride, dilation, padding in zip(places, taps, *steps, strict=True)
    ]
    source = [image.index, channel.index]
    grouped, size = (0, image.extent) if attributes.batch_group_count > 1 else (1, channel.extent)
    source[grouped] += group.index * size
    dilations = arranged([1, 1, *attributes.lhs_dilation], input_order)
    zero = elements.scalar(0, lhs.element_type)
    left = values.run(elements.padded(lhs, arranged([*source, *window], input_order), dilations, zero))
    output_feature = group.index * feature.extent + feature.index
    right = values.at(rhs, arranged([output_feature, channel.index, *(x.index for x in taps)], kernel_order))
    rows = [axis for axis in arranged([image, None, *places], output_order) if axis]
    reduced = [axis for axis in arranged([None, channel, *taps], input_order) if axis]
    point = arranged([image.index, output_feature, *(x.index for x in places)], output_order)
    return Terms([group], rows, [feature], reduced, left, right, point)
