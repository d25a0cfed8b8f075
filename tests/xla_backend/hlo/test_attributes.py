"""Attributes are typed fields, and stay a plain mapping for backends and saved programs."""

import ast
import inspect

from transfer.element_type import F32
from transfer.shape import Shape
from xla_backend.hlo import collective_calls, ops
from xla_backend.hlo.attributes import Attributes, DotSide, Indexing, dot_sides
from xla_backend.tools.testing.random_programs import generate

FIELDS = set(Attributes.__annotations__)


def _keys_in(node):
    """The attribute names that one node of the constructors' source spells."""
    if isinstance(node, ast.Dict):
        return [key.value for key in node.keys if key is not None]
    if isinstance(node, ast.Subscript) and getattr(node.value, "id", None) == "attributes":
        return [node.slice.value]
    if isinstance(node, ast.Call) and getattr(node.func, "id", None) == "_array":
        return [keyword.arg for keyword in node.keywords if keyword.arg]
    return []


def test_every_attribute_that_a_constructor_spells_is_a_field():
    keys = {key for node in ast.walk(ast.parse(inspect.getsource(ops))) for key in _keys_in(node)}
    assert {"value", "permutation", "is_sorted", "result_layouts", "native_op"} <= keys <= FIELDS


def test_every_attribute_of_random_programs_reads_the_same_both_ways():
    seen = set()
    for seed in range(60):
        for instruction in generate(seed).module.entry.walk():
            attributes = instruction.attributes
            assert all(getattr(attributes, key) is value for key, value in attributes.items())
            seen.update(attributes)
    assert {"input_batch_dimension", "offset_dims"} <= seen <= FIELDS


def test_the_sides_of_a_dot():
    lhs, rhs = ops.parameter(Shape(F32, (2, 3, 4, 5))), ops.parameter(Shape(F32, (4, 6, 3)))
    dot = ops.dot_general(lhs, rhs, ([2], [0]), ([1], [2]))
    assert dot_sides(dot) == (DotSide((1,), (2,), (0, 3)), DotSide((2,), (0,), (1,)))


def test_a_collective_is_stored_as_a_plain_tuple():
    operand = ops.parameter(Shape(F32, (2,)))
    (call,) = collective_calls.all_reduce(operand, [[0, 1]]).operands
    assert type(call.attributes["collective"]) is tuple
    assert (call.name, call.attributes.collective.groups) == ("all-reduce", ((0, 1),))
    assert (operand.name, operand.attributes.collective) == ("parameter", None)


class _OwnNames(Attributes):
    """Each attribute's value is its name, in a tuple where it is a list of dimensions."""

    def __missing__(self, name):
        return (name,) if name.endswith("spatial_dimensions") else name


def test_views_list_the_attributes_of_the_specification():
    """The evaluator reads through these too, so comparing with it would not show a mix-up."""
    attributes = _OwnNames()
    assert attributes.slice_bounds == ("start_indices", "limit_indices", "strides")
    assert attributes.pad_amounts == ("edge_padding_low", "edge_padding_high", "interior_padding")
    assert attributes.gather_indexing == Indexing(
        window="offset_dims",
        dropped="collapsed_slice_dims",
        index_map="start_index_map",
        operand_batching="operand_batching_dims",
        indices_batching="start_indices_batching_dims",
    )
    assert attributes.scatter_indexing == Indexing(
        window="update_window_dims",
        dropped="inserted_window_dims",
        index_map="scatter_dims_to_operand_dims",
        operand_batching="input_batching_dims",
        indices_batching="scatter_indices_batching_dims",
    )
    assert attributes.convolution_orders == (
        ("input_batch_dimension", "input_feature_dimension", "input_spatial_dimensions"),
        ("kernel_output_feature_dimension", "kernel_input_feature_dimension", "kernel_spatial_dimensions"),
        ("output_batch_dimension", "output_feature_dimension", "output_spatial_dimensions"),
    )
