"""From JAX functions and modules to an object and a header."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from xla_backend.aot.build import build
from xla_backend.aot.functions import AotFunction
from xla_backend.aot.names import check_identifier
from xla_backend.aot.options import AotCompilationOptions
from xla_backend.aot.result import AotCompilationResult
from xla_backend.frontend.programs import read_program
from xla_backend.support.errors import InvalidArgumentError
from xla_backend.support.validation import require


def _by_prefix(functions: Mapping[str, Any], name: str) -> dict[str, tuple[Any, ...]]:
    """Each function with its example arguments, by the start of its symbols."""
    for key in functions:
        check_identifier(f"{name}_{key}" if isinstance(key, str) and key else key)
    if not functions or len({key.upper() for key in functions}) < len(functions):
        raise InvalidArgumentError(f"give functions whose names differ by more than case, not {[*functions]}")
    return {
        f"{name}_{key}": tuple(value) if isinstance(value, tuple | list) and value else (value,)
        for key, value in functions.items()
    }


def compile_ahead_of_time(
    function_or_module: Any, /, *example_args: Any, options: AotCompilationOptions | None = None
) -> AotCompilationResult:
    """Compile whatever `compile` takes into code that needs no runtime.

    For several functions in one object, give a mapping from each name to `(function, *example_args)`.
    """
    require(isinstance(options, AotCompilationOptions | None), "options", "AotCompilationOptions", options)
    options = options or AotCompilationOptions()
    if not isinstance(function_or_module, Mapping):
        requests = {options.name: (function_or_module, *example_args)}
    elif example_args:
        raise InvalidArgumentError("with several functions, each one's examples go beside it in the mapping")
    else:
        requests = _by_prefix(function_or_module, options.name)
    functions = [
        AotFunction.of_program(prefix, read_program(source, examples, "cpu"))
        for prefix, (source, *examples) in requests.items()
    ]
    return build(functions, options)
