"""Rewrites ops for arrays that have one of their axes last."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from codegen.targets.costs.passes import PassCosts
from transfer.shape import Shape
from xla_backend.hlo import ops
from xla_backend.hlo.attributes import dot_sides
from xla_backend.hlo.ir import Computation, Instruction, map_arrays
from xla_backend.hlo.rewrite import append_new
from xla_backend.passes.batch_last.plan import is_batch_of_products, leaving, operand_axes

Order = Sequence[int]
"""The old axis at each place."""


def _order(rank: int, axis: int | None) -> Order:
    return range(rank) if axis is None else [*range(axis), *range(axis + 1, rank), axis]


def _picked(values: Sequence[Any], order: Order) -> tuple[Any, ...]:
    return tuple(values[axis] for axis in order)


def _places(axes: Iterable[int], order: Order) -> tuple[int, ...]:
    return tuple(map(order.index, axes))


# Each rule gives the attributes that change, from the orders of the result and of the operands.


def _each_axis(*names: str) -> Callable[..., dict[str, Any]]:
    return lambda x, order, *_: {name: _picked(x.attributes[name], order) for name in names}


def _indexing(
    x: Instruction, windows: Order, whole: Order, indices: Order, names: Sequence[str]
) -> dict[str, Any]:
    """For a gather or scatter, given the names of its dimension numbers in the order of `Indexing`."""
    old = x.attributes.gather_indexing if x.opcode == "gather" else x.attributes.scatter_indexing
    pairs = sorted(
        zip(_places(old.operand_batching, whole), _places(old.indices_batching, indices), strict=True)
    )
    numbers = (
        sorted(_places(old.window, windows)),
        sorted(_places(old.dropped, whole)),
        _places(old.index_map, whole),
        *([pair[side] for pair in pairs] for side in (0, 1)),
    )
    vector = [*indices, len(indices)].index(x.attributes.index_vector_dim)
    return {"index_vector_dim": vector, **dict(zip(names, map(tuple, numbers), strict=True))}


def _gather(x: Instruction, order: Order, whole: Order, indices: Order) -> dict[str, Any]:
    names = (
        "offset_dims collapsed_slice_dims start_index_map operand_batching_dims start_indices_batching_dims"
    )
    sizes = _picked(x.attributes.slice_sizes, whole)
    return {"slice_sizes": sizes, **_indexing(x, order, whole, indices, names.split())}


def _scatter(x: Instruction, order: Order, *operands: Order) -> dict[str, Any]:
    names = (
        *("update_window_dims", "inserted_window_dims", "scatter_dims_to_operand_dims"),
        *("input_batching_dims", "scatter_indices_batching_dims"),
    )
    return _indexing(x, operands[-1], order, operands[len(operands) // 2], names)


def _one_axis(x: Instruction, order: Order, *_: Order) -> dict[str, Any]:
    name = "iota_dimension" if x.opcode == "iota" else "dimension"
    return {name: order.index(x.attributes[name])}


def _some_axes(x: Instruction, _: Order, operand: Order, *others: Order) -> dict[str, Any]:
    return {"dimensions": tuple(sorted(_places(x.attributes.dimensions, operand)))}


_ATTRIBUTES: dict[str, Callable[..., dict[str, Any]]] = {
    **dict.fromkeys(("concatenate", "cumulative", "iota"), _one_axis),
    **dict.fromkeys(("reduce", "reverse"), _some_axes),
    "broadcast_in_dim": lambda x, order, operand: {
        "broadcast_dimensions": _places(_picked(x.attributes.broadcast_dimensions, operand), order)
    },
    "gather": _gather,
    "pad": _each_axis("edge_padding_low", "edge_padding_high", "interior_padding"),
    "scatter": _scatter,
    "slice": _each_axis("start_indices", "limit_indices", "strides"),
    "transpose": lambda x, order, operand: {
        "permutation": _places(_picked(x.attributes.permutation, order), operand)
    },
}


def _product(
    x: Instruction, operands: Sequence[Instruction], order: Order, orders: Sequence[Order]
) -> Instruction:
    """A product in which only one side has the batch, among its rows or columns."""
    (left, right), (lhs, rhs) = dot_sides(x), operands
    contracting = _places(left.contracting, orders[0]), _places(right.contracting, orders[1])
    batching = _places(left.batching, orders[0]), _places(right.batching, orders[1])
    dot = ops.dot_general(lhs, rhs, contracting, batching, x.element_type, x.attributes.precision)
    axes = list(range(len(batching[0])))
    for side, own in zip((left, right), orders, strict=True):
        axes += [len(axes) + side.free.index(axis) for axis in own if axis in side.free]
    return ops.transpose(dot, _places(order, axes))


def _sums_in_lanes(
    x: Instruction, operands: Sequence[Instruction], order: Order, orders: Sequence[Order]
) -> Instruction:
    """A product as a multiplication and a sum, in which the terms come just before the batch."""
    sides = dot_sides(x)
    terms = [x.operands[0].dimensions[axis] for axis in sides[0].contracting]
    reduced = range(x.rank - 1, x.rank - 1 + len(terms))
    *outer, batch = _picked(x.dimensions, order)
    places = dict(zip(order, [*range(x.rank - 1), reduced.stop], strict=True))
    free = iter(range(len(sides[0].batching), x.rank))
    factors = []
    for side, operand, own in zip(sides, operands, orders, strict=True):
        mapping = {axis: places[number] for number, axis in enumerate(side.batching)}
        mapping |= dict(zip(side.contracting, reduced, strict=True))
        mapping |= {axis: places[next(free)] for axis in side.free}
        factor = ops.convert(operand, x.element_type)
        factors.append(ops.broadcast(factor, (*outer, *terms, batch), map(mapping.__getitem__, own)))
    return ops.reduce_with("add", ops.elementwise("multiply", *factors), 0, reduced)


class _Mover:
    """Rewrites one computation. A value is transposed for any user that wants another order than it has."""

    def __init__(self, axes: Mapping[Instruction, int], costs: PassCosts) -> None:
        self.axes = axes
        self.costs = costs
        self.made: dict[Instruction, tuple[Instruction, int | None]] = {}
        """Each value as it is made, with the axis that it then has last."""
        self.transposed: dict[tuple[Instruction, int | None], Instruction] = {}

    def _value(self, x: Instruction, axis: int | None) -> Instruction:
        made, own = self.made[x]
        if own == axis:
            return made
        if (x, axis) not in self.transposed:
            self.transposed[x, axis] = ops.transpose(made, _places(_order(x.rank, axis), _order(x.rank, own)))
        return self.transposed[x, axis]

    def computation(
        self, computation: Computation, given: Sequence[int | None], returned: Sequence[int | None]
    ) -> Computation:
        for x, axis in zip(computation.parameters, given, strict=True):
            self.made[x] = x.changed(_moved(x.shape, axis)), axis
        parameters = [self.made[x][0] for x in computation.parameters]
        order = dict.fromkeys(parameters)
        for x in computation.instructions[len(parameters) :]:
            self.made[x] = self._op(x)
            append_new(order, [self.made[x][0]], x.location)
        return Computation(parameters, map(self._value, computation.results, returned), order)

    def _inner(
        self, computation: Computation, given: Sequence[int | None], returned: Sequence[int | None]
    ) -> Computation:
        return _Mover(self.axes, self.costs).computation(computation, given, returned)

    def _control_flow(self, op: Instruction) -> Instruction:
        given = list(map(self.axes.get, op.computations[-1].parameters))
        returned = list(map(self.axes.get, leaving(op)))
        if op.opcode == "while":
            condition, body = op.computations
            computations = [self._inner(condition, given, [None]), self._inner(body, given, returned)]
        else:
            computations = [self._inner(branch, given, returned) for branch in op.computations]
        operands = map(self._value, op.operands, given if op.opcode == "while" else [None, *given])
        return op.changed(Shape.tuple_of(map(_moved, op.result_shapes, returned)), operands, computations)

    def _op(self, x: Instruction) -> tuple[Instruction, int | None]:
        if x.opcode in ("case", "while"):
            return self._control_flow(x), None
        if x.opcode == "get_tuple_element":
            (source,) = x.operands
            made, axis = self.made[source]
            axis = (
                self.axes.get(leaving(source)[x.attributes.index])
                if source.opcode in ("case", "while")
                else axis
            )
            return x.changed(_moved(x.shape, axis), [made]), axis
        axis = self.axes.get(x)
        sources = None if axis is None else operand_axes(x, axis, self.costs)
        if axis is None or sources is None:
            inner = (
                [with_batch_last(x.computations[0], self.axes, self.costs)]
                if x.opcode == "tiled_call"
                else None
            )
            return x.with_operands([self._value(operand, None) for operand in x.operands], inner), None
        return self._moved_op(x, axis, sources), axis

    def _moved_op(self, x: Instruction, axis: int, sources: Sequence[int | None]) -> Instruction:
        operands = list(map(self._value, x.operands, sources))
        order = _order(len(x.result_dimensions), axis)
        orders = [_order(operand.rank, source) for operand, source in zip(x.operands, sources, strict=True)]
        if x.opcode == "dot_general":
            build = _sums_in_lanes if is_batch_of_products(x, axis) else _product
            return build(x, operands, order, orders)
        if x.opcode in ("dynamic_slice", "dynamic_update_slice"):
            operands[-len(order) :] = _picked(operands[-len(order) :], order)
        attributes = _ATTRIBUTES[x.opcode](x, order, *orders) if x.opcode in _ATTRIBUTES else {}
        return x.changed(map_arrays(x.shape, lambda shape: _moved(shape, axis)), operands, **attributes)


def _moved(shape: Shape, axis: int | None) -> Shape:
    return (
        shape
        if axis is None
        else Shape(shape.element_type, _picked(shape.dimensions, _order(shape.rank, axis)))
    )


def with_batch_last(
    computation: Computation, axes: Mapping[Instruction, int], costs: PassCosts
) -> Computation:
    """A computation that takes and gives what this one does, and in which values have these axes last."""
    given, returned = [None] * len(computation.parameters), [None] * len(computation.results)
    return _Mover(axes, costs).computation(computation, given, returned)
