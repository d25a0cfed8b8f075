"""Lowers a JAX function, and reads what JAX keeps private about its arguments and results."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from jax._src.interpreters import mlir

from xla_backend.runtime.jax_internals import cudnn_attention, lowerings
from xla_backend.support.errors import UnsupportedError


def trace(jitted: Any, examples: Sequence[Any], platform: str) -> Any:
    """Trace a function for one of our platforms, whatever JAX's default device."""
    lowerings.install(f"xb_{platform}")
    with cudnn_attention.traced_for_us():
        return jitted.trace(*examples)


def lower(traced: Any, platform: str) -> Any:
    """Lower a traced function for one of our platforms, which JAX need not have started."""
    name = f"xb_{platform}"
    lowerings.install(name)
    lowered = traced.lower(lowering_platforms=(name,))
    if lowered._lowering.compile_args.get("mut"):
        raise UnsupportedError("a function that changes a jax.Ref can run only through jax.jit")
    return lowered


def bytecode(lowered: Any) -> bytes:
    return mlir.module_to_bytecode(lowered.compiler_ir("stablehlo"))


def parameters(lowered: Any) -> tuple[list[int], list[Any]]:
    """Which values the module takes, counting hoisted constants and then leaves; and those constants."""
    return sorted(lowered._lowering.compile_args["kept_var_idx"]), list(lowered._lowering.const_args)


def static_positions(function: Any) -> tuple[int, ...]:
    """The positions of a jitted function's static arguments; none for anything else."""
    return getattr(getattr(function, "_jit_info", None), "static_argnums", ())


def key_implementation(dtype: Any) -> Any:
    return dtype._impl


def key_implementation_name(implementation: Any) -> str:
    """The name by which `jax.random.wrap_key_data` finds it."""
    return implementation if isinstance(implementation, str) else implementation.name


def argument_paths(traced: Any) -> list[str]:
    """Each leaf of the arguments as Python would spell it, such as `params['w']`."""
    return list(traced.jaxpr.debug_info.arg_names or ())


def node_serializers() -> tuple[dict[type, Any], dict[str, Any]]:
    """What `jax.export.register_pytree_node_serialization` was told.

    By type, a name and a function from a node's data to bytes. By name, the type, the inverse function,
    and one that makes a node from its data and its children.
    """
    from jax._src.export import _export

    return _export.serialization_registry, _export.deserialization_registry
