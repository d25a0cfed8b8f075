"""The kit's cases cover every op, and can be written as StableHLO."""

import pytest
from jaxlib.mlir.dialects import stablehlo

from transfer.element_type import F32
from xla_backend.hlo.op_checks import CHECKS
from xla_backend.hlo.verifier import verify
from xla_backend.importer import import_module
from xla_backend.importer.rules import RULES
from xla_backend.tools.kit.catalog import VARIANTS
from xla_backend.tools.kit.models import MODELS
from xla_backend.tools.kit.stablehlo_text import print_stablehlo
from xla_backend.tools.kit.verdicts import reference
from xla_backend.tools.testing.comparison import mismatch
from xla_backend.tools.testing.random_programs.dice import ALL_TYPES

MADE_BY_PASSES = {"argsort", "convolution_call", "cumulative", "dft", "fusion", "native_call", "tiled_call"}
MADE_BY_PASSES |= {"allocate", "pairwise_fold", "unpack_panels"}


def test_every_op_that_a_backend_can_be_given_has_cases():
    assert not MADE_BY_PASSES & RULES.keys()
    # The cases of every op with several results use get_tuple_element.
    assert {variant.opcode for variant in VARIANTS} == set(CHECKS) - MADE_BY_PASSES - {"get_tuple_element"}


def _survives_printing(sample):
    verify(sample.module)
    again = import_module(print_stablehlo(sample.module), is_trusted=True)
    results = zip(*(reference(x.entry, sample.arguments) for x in (again, sample.module)), strict=True)
    return again.aliases == sample.module.aliases and not any(mismatch(*pair) for pair in results)


def test_each_variant_uses_its_op_and_can_be_shrunk_and_printed():
    for variant in VARIANTS:
        types = list(filter(variant.accepts, ALL_TYPES))
        if not types:
            assert variant.opcode == "bitcast_convert"
            continue
        if variant.opcode == "fma" and not hasattr(stablehlo, "FmaOp"):
            continue  # An older jaxlib cannot read it back.
        for element_type in types if variant.opcode == "constant" else [F32 if F32 in types else types[-1]]:
            assert variant.opcode in {
                x.opcode for x in variant.sample(element_type).module.entry.instructions
            }
            for limit in (1, 3):
                assert _survives_printing(variant.sample(element_type, limit)), (
                    variant,
                    element_type,
                    limit,
                )


@pytest.mark.parametrize("name", ["recurrence", "training_step", "embedding"])
def test_a_model_can_be_printed(name):
    assert _survives_printing(MODELS[name].sample(F32, "interpreter"))
