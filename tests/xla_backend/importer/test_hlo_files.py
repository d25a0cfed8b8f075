"""HLO as XLA and people write it: comments, protos in text form, donation, and the ops of optimised dumps."""

import numpy as np
import pytest
from jaxlib import _hlo

import xla_backend as xb
from tests.support.aot.host import call_object
from tests.support.programs import run
from xla_backend.importer import import_module, text_proto
from xla_backend.support.protobuf import message_field

X = np.float32([1, 2])
SHAPE = "element_type: F32 dimensions: 2 layout { minor_to_major: [0] } is_dynamic_dimension: false"
TEXT_PROTO = f"""
name: "sc" 'ale'  # Adjacent strings are one.
entry_computation_name: "main"
entry_computation_id: 0x7
computations {{
  name: "main"
  id: 7
  root_id: 3
  instructions {{ name: "x" opcode: "parameter" id: 1 shape {{ {SHAPE} }} parameter_name: "reserved" }}
  instructions: <
    name: "factors", opcode: "constant"; id: 2 shape {{ {SHAPE} }}
    literal {{ shape {{ {SHAPE} }} f32s: 2.5f f32s: -inf }}
    metadata {{ op_name: "a \\"}}\\" \\303\\251 # constant({{...}})" 999: 1 }}
  >
  instructions {{ name: "y" opcode: "multiply" id: 3 operand_ids: [1, 2] shape {{ {SHAPE} }} }}
}}
host_program_shape {{ parameters {{ {SHAPE} }} result {{ {SHAPE} }} parameter_names: "x" }}
input_output_alias {{ entries {{ kind: MAY_ALIAS }} }}
"""


@pytest.mark.parametrize(
    "wrapper", ["%s", "# proto-message: xla.HloProto\nhlo_module {%s}", "hlo { hlo_module {%s} } result {}"]
)
def test_a_proto_in_text_form(wrapper):
    module = import_module(wrapper % TEXT_PROTO)
    np.testing.assert_array_equal(run(module, X), [[2.5, -np.inf]])
    assert (module.name, module.aliases) == ("scale", {0: 0})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('name: "m"\nnmae: 1', "line 2 .* xla.HloModuleProto has no field 'nmae'"),
        ('name: "m" id: "1"', '"1" is no value'),
        ("name: m", "m is no value"),
        ("id: 99999999999999999999", "is no value"),
        ("host_program_shape { result { element_type: F33 } }", "F33 is no value"),
        ("computations { name: 'c'", "ends too early"),
        ("computations { >", "has no field '>'"),
        ("host_program_shape { result {" + "tuple_shapes {" * 200, "nest too deeply"),
    ],
)
def test_a_mistake_in_a_text_proto_is_named(text, message):
    with pytest.raises(ValueError, match=message):
        text_proto.as_binary(text, ".xla.HloModuleProto")


def test_block_comments_may_come_first_and_hold_anything():
    comments = f"/* Twice x.\n {'(' * 2000} constant({{...}}) */ // More.\n/**/"
    module = import_module(
        comments + "HloModule m ENTRY e { x = f32[2] parameter(0) ROOT y = f32[2] add(x, x) }"
    )
    np.testing.assert_array_equal(run(module, X), [2 * X])


DONATING = """HloModule step, input_output_alias={ {1,0}: (0, {1}, must-alias) }, buffer_donor={ (2, {}) }
ENTRY main {
  state = (f32[2], f32[2]) parameter(0)
  kept = f32[2] parameter(1)
  given = f32[2] parameter(2)
  first = f32[2] get-tuple-element(state), index=0
  second = f32[2] get-tuple-element(state), index=1
  sum = f32[2] add(first, given)
  reversed = f32[2] reverse(second), dimensions={0}
  product = f32[2] multiply(reversed, kept)
  inner = (f32[2]) tuple(product)
  ROOT outer = (f32[2], (f32[2])) tuple(sum, inner)
}"""
ARGUMENTS, RESULTS = [X, 2 * X, 3 * X, 4 * X], [5 * X, 6 * X * X[::-1]]


def test_donation_in_a_snapshot():
    proto = _hlo.hlo_module_from_text(DONATING).as_serialized_hlo_module_proto()
    module = import_module(message_field(1, message_field(1, proto)))
    assert (module.aliases, module.donated_parameters) == ({1: 1, 0: 3}, {1, 3})


def test_donation_in_text_reaches_the_saved_file_and_the_header(tmp_path):
    executable = xb.compile(DONATING)
    np.testing.assert_array_equal(executable(*ARGUMENTS), RESULTS)
    executable.save(tmp_path / "step.xbx")
    built = xb.compile_ahead_of_time(tmp_path / "step.xbx")
    np.testing.assert_array_equal(call_object(built, tmp_path, ARGUMENTS, RESULTS), RESULTS)
    header = (tmp_path / "model.h").read_text()
    assert "MODEL_RESULT0_MAY_BE_ARG 3" in header and "MODEL_RESULT1_MAY_BE_ARG 1" in header
    np.testing.assert_array_equal(ARGUMENTS, [X, 2 * X, 3 * X, 4 * X])


def test_the_copies_of_an_optimised_dump():
    module = import_module("""HloModule m, is_scheduled=true
        fused {
          x = f32[2] parameter(0)
          copied = f32[2] copy(x)
          ROOT negated = f32[2] negate(copied)
        }
        ENTRY main {
          x = f32[2] parameter(0)
          token.0 = token[] after-all()
          token.1 = token[] copy(token.0)
          pair.0 = (f32[2], token[]) tuple(x, token.1)
          pair.1 = (f32[2], token[]) copy(pair.0)
          first = f32[2] get-tuple-element(pair.1), index=0
          later = f32[2] add-dependency(first, token.1)
          copying = (f32[2]{0:S(1)}, f32[2], u32[]) copy-start(later)
          moved = f32[2]{0:S(1)} copy-done(copying)
          started = ((f32[2]), f32[2], s32[]) fusion-start(moved), kind=kLoop, calls=fused
          ROOT done = f32[2] fusion-done(started)
        }""")
    np.testing.assert_array_equal(run(module, X), [-X])


def test_one_bit_integers_are_not_taken_for_predicates():
    with pytest.raises(xb.UnsupportedError, match="no ops on s1"):
        import_module("ENTRY e { x = s1[2] parameter(0) ROOT y = f32[2] convert(x) }")
