"""A case whose many branches each read values of their own."""

import numpy as np

import xla_backend as xb
from xla_backend.importer import import_module

COUNT = 70


def wide_case():
    """Branch n gives argument n. Unlike `lax.switch`, it does not clamp the index."""
    arguments = ", ".join(f"%x{n}: tensor<i32>" for n in range(COUNT))
    branches = ", ".join(f"{{ stablehlo.return %x{n} : tensor<i32> }}" for n in range(COUNT))
    return f"""func.func @main(%index: tensor<i32>, {arguments}) -> tensor<i32> {{
      %y = "stablehlo.case"(%index) ({branches}) : (tensor<i32>) -> tensor<i32>
      return %y : tensor<i32> }}"""


def test_it_does_not_grow_with_the_square_of_the_branches():
    assert sum(x.opcode == "parameter" for x in import_module(wide_case()).entry.walk()) < COUNT**2 / 2


def test_each_index_picks_its_branch_or_else_the_last(platform):
    function = xb.compile(wide_case(), platform=platform)
    values = np.arange(COUNT, dtype=np.int32) * 3
    for index in (*range(COUNT + 6), -1, -4, -(2**31), 2**31 - 1):
        assert function(np.int32(index), *values) == values[index if 0 <= index < COUNT else -1]
