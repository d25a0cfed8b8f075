"""The check of Shardy's reshards, on modules that lack one."""

import pytest

from xla_backend.importer import parsing
from xla_backend.importer.sharding.guards import check_splits
from xla_backend.importer.sharding.mesh import Meshes
from xla_backend.support.errors import UnsupportedError

PRODUCT = """
sdy.mesh @mesh = <["x"=2, "y"=2]>
func.func @main(%a: tensor<4x4xf32> {sdy.sharding = #sdy.sharding<@mesh, LEFT>},
                %b: tensor<4x4xf32> {sdy.sharding = #sdy.sharding<@mesh, RIGHT>}) -> tensor<4x4xf32> {
  %0 = stablehlo.dot_general %a, %b, contracting_dims = [1] x [0] {
    sdy.sharding = #sdy.sharding_per_value<[<@mesh, RESULT>]>,
    sdy.sharding_rule = #sdy.op_sharding_rule<([i, k], [k, j])->([i, j]) {i=4, j=4, k=4}
                                              reduction={k} need_replication={j}>
  } : (tensor<4x4xf32>, tensor<4x4xf32>) -> tensor<4x4xf32>
  return %0 : tensor<4x4xf32>
}"""
WHOLE, ROWS, COLUMNS = "[{}, {}]", '[{"x"}, {}]', '[{}, {"x"}]'


def check(left, right, result):
    text = PRODUCT.replace("LEFT", left).replace("RIGHT", right).replace("RESULT", result)
    with parsing.borrowed_context(len(text)):
        module = parsing.parse_here(text)
        check_splits(module, Meshes(module, 4))


@pytest.mark.parametrize(
    "shardings, message",
    [
        ((ROWS, WHOLE, ROWS.replace("x", "y")), "its rule forbids"),
        ((WHOLE, COLUMNS, COLUMNS), "its rule forbids"),
        ((COLUMNS, ROWS, WHOLE), "its rule forbids"),
        ((COLUMNS, ROWS, WHOLE + ', unreduced={"x"}'), "unreduced axes"),
    ],
    ids=["other axes", "a whole factor", "no all-reduce", "unreduced"],
)
def test_a_split_that_would_be_wrong_is_refused(shardings, message):
    check(ROWS, WHOLE, ROWS)
    with pytest.raises(UnsupportedError, match=message):
        check(*shardings)
