"""Checks that a module is well formed. MLIR has checked the user's input, so a failure here is our fault."""

from __future__ import annotations

from xla_backend.hlo import opcodes
from xla_backend.hlo.ir import Computation, Instruction, Module
from xla_backend.hlo.op_checks import CHECKS, Violation, require
from xla_backend.support.errors import InternalError


def verify(module: Module) -> None:
    """Raise InternalError, naming the op, at the first rule that the module breaks."""
    for computation in module.entry.distinct_computations():
        _verify_computation(computation)
    parameters, results = module.entry.parameters, module.entry.results
    if len(set(module.aliases.values())) < len(module.aliases):
        raise InternalError("two results alias one parameter")
    for result, parameter in module.aliases.items():
        is_present = 0 <= result < len(results) and 0 <= parameter < len(parameters)
        if not is_present or results[result].shape.byte_size != parameters[parameter].shape.byte_size:
            raise InternalError(f"result {result} cannot alias parameter {parameter}")


def _verify_computation(computation: Computation) -> None:
    defined: set[Instruction] = set()
    parameters, results = set(computation.parameters), set(computation.results)
    if len(parameters) < len(computation.parameters):
        raise InternalError("a computation lists one parameter twice")
    for instruction in computation.instructions:
        verify_instruction(instruction)
        is_parameter = instruction.opcode == "parameter"
        if is_parameter != (instruction in parameters):
            raise InternalError(f"invalid {instruction!r}: it does not belong to its computation")
        if not defined.issuperset(instruction.operands):
            raise InternalError(f"invalid {instruction!r}: it comes before an operand")
        if instruction.shape.is_tuple and (is_parameter or instruction in results):
            raise InternalError(f"invalid {instruction!r}: a tuple enters or leaves a computation")
        defined.add(instruction)


def verify_instruction(instruction: Instruction, error_type: type[Exception] = InternalError) -> None:
    """Check one op's operands, attributes and shape, but not the insides of its computations."""
    try:
        _apply_checks(instruction)
    except Violation as violation:
        raise error_type(f"invalid {instruction!r}: {violation}") from None
    except (LookupError, TypeError, ValueError, ZeroDivisionError) as error:
        raise error_type(f"invalid {instruction!r}: bad operands or attributes ({error!r})") from error


def _apply_checks(instruction: Instruction) -> None:
    is_own = opcodes.is_own(instruction.opcode)
    require(is_own or instruction.opcode in CHECKS, "no finished computation has this opcode")
    if instruction.opcode != "get_tuple_element":
        require(not any(x.shape.is_tuple for x in instruction.operands), "an operand is a tuple")
    require(min(instruction.dimensions, default=0) >= 0, "a dimension is negative")
    if instruction.opcode != "constant":
        hash(tuple(instruction.attributes.values()))
    expected = None if is_own else CHECKS[instruction.opcode](instruction, *instruction.operands)
    if expected is not None and expected.shape != instruction.shape:
        raise Violation(f"its shape should be {expected.shape}")


# What the checks of ops are made of
