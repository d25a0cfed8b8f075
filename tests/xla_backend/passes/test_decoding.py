"""A product with few rows decodes its weights as it reads them, so no kernel stores them."""

import jax.numpy as jnp
import pytest
from jax import lax

from tests.support import quantized
from tests.support.cpu import check, kernels_of, optimize
from tests.support.programs import module_of

TERMS, COLUMNS = 128, 1536


def stores_weights(module):
    results = (shape for kernel in kernels_of(module.entry) for shape in kernel.result_shapes)
    return any(shape.element_count >= TERMS * COLUMNS // 2 for shape in results)


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("form", quantized.FORMS)
def test_weights_are_never_stored(form, axis):
    function, arguments = quantized.layer(form, 4, TERMS, COLUMNS, axis)

    def twice(x, *weights):
        return function(jnp.sign(function(x, *weights)[:, :TERMS]).astype(x.dtype), *weights)

    assert not stores_weights(optimize(module_of(twice, *arguments)))


@pytest.mark.parametrize("form", [x for x in quantized.FORMS if x is not quantized.cast])
def test_a_loop_hoists_no_wider_copy(form):
    function, arguments = quantized.layer(form, 1, TERMS, COLUMNS, 0)

    def steps(x, *weights):
        return lax.fori_loop(0, 3, lambda _, x: jnp.sign(function(x, *weights)[:, :TERMS]).astype(x.dtype), x)

    assert not stores_weights(check(steps, *arguments))


def test_many_rows_share_one_decoded_copy():
    function, arguments = quantized.layer(quantized.int8_by_channel, 4096, TERMS, COLUMNS, 0)
    assert len(kernels_of(optimize(module_of(function, *arguments)).entry)) == 2
