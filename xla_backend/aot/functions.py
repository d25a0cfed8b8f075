"""A function as C sees it: one pointer for each leaf of its arguments and results, each with a name."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from xla_backend.frontend.convention import TreeConvention, leaf_paths, physical
from xla_backend.frontend.programs import UserProgram, shape_of
from xla_backend.hlo import ops
from xla_backend.hlo.ir import Computation, Module
from xla_backend.hlo.rewrite import clone
from xla_backend.runtime.jax_internals import jax_functions

_HEAD = re.compile(r"\w*")
_FIRST_KEY = re.compile(r"result(\[[^\]]*\]|\.\w+)")


@dataclass(frozen=True, kw_only=True)
class AotFunction:
    """One function of a build. A path, such as `params['w']`, says where a leaf is in its Python tree."""

    prefix: str
    """The start of its symbols."""
    module: Module
    argument_paths: Sequence[str]
    result_paths: Sequence[str]

    @staticmethod
    def of_module(prefix: str, module: Module) -> AotFunction:
        return AotFunction(
            prefix=prefix,
            module=module,
            argument_paths=[f"arg{number}" for number in range(len(module.entry.parameters))],
            result_paths=[f"result[{number}]" for number in range(len(module.entry.results))],
        )

    @staticmethod
    def of_program(prefix: str, program: UserProgram) -> AotFunction:
        module = program.source.read()
        convention = program.convention
        # A program with tokens has effects, which the build reports.
        if not isinstance(convention, TreeConvention) or len(module.entry.parameters) > len(convention.kept):
            return AotFunction.of_module(prefix, module)
        arguments = jax_functions.argument_paths(program.traced) if program.traced else []
        if len(arguments) != len(program.leaves):
            trees = enumerate(convention.in_tree.children()[0].children())
            arguments = [path for number, tree in trees for path in leaf_paths(f"arg{number}", tree)]
            arguments += leaf_paths("keyword", convention.in_tree.children()[1])
        results = leaf_paths("result", convention.out_tree)
        module = _taking_every_leaf(module, convention, program.leaves)
        module = dataclasses.replace(module, aliases=_aliases_by_path(module, arguments, results))
        return AotFunction(prefix=prefix, module=module, argument_paths=arguments, result_paths=results)


def _taking_every_leaf(module: Module, convention: TreeConvention, leaves: Sequence[Any]) -> Module:
    """The module with one parameter for each leaf. JAX drops unused arguments, and may pass constants."""
    entry = module.entry
    hidden_count = len(convention.hidden)
    places = [number - hidden_count for number in convention.kept]  # Negative for the constants.
    taken = dict(zip(places, entry.parameters, strict=True))
    parameters = [
        ops.parameter(taken[place].shape if place in taken else shape_of(place, leaf))
        for place, leaf in enumerate(leaves)
    ]
    arguments = [
        parameters[place]
        if place >= 0
        else ops.constant(np.asarray(physical(convention.hidden[place], parameter.element_type.dtype)))
        for place, parameter in taken.items()
    ]
    copies = clone(entry, arguments)
    return Module(
        name=module.name,
        entry=Computation(parameters, [copies[result] for result in entry.results], copies.values()),
        aliases={result: places[parameter] for result, parameter in module.aliases.items()},
        donated_parameters=frozenset(places[parameter] for parameter in module.donated_parameters),
    )


def _aliases_by_path(module: Module, arguments: Sequence[str], results: Sequence[str]) -> dict[int, int]:
    """Pair donated arguments with results by their paths, so that state is updated in place.

    JAX gives a donated array to the first result of its shape. Here `state['x']` instead becomes
    `result[0]['x']`, if possible at the position that `state` has.
    """
    heads = [_HEAD.findall(path)[0] for path in arguments]
    positions = {head: position for position, head in enumerate(dict.fromkeys(heads))}
    entry = module.entry
    aliases = {}
    for parameter in sorted(module.donated_parameters):
        tail = arguments[parameter].removeprefix(heads[parameter])
        fitting = [
            number
            for number, path in enumerate(results)
            if number not in aliases
            and entry.results[number].shape == entry.parameters[parameter].shape
            and tail in (path.removeprefix("result"), _FIRST_KEY.sub("", path, count=1))
        ]
        preferred = f"result[{positions[heads[parameter]]}]{tail}"
        if fitting:
            aliases[min(fitting, key=lambda number: results[number] != preferred)] = parameter
    for result, parameter in module.aliases.items():
        # A buffer is aligned only for its own elements.
        is_alike = entry.results[result].element_type is entry.parameters[parameter].element_type
        if is_alike and result not in aliases and parameter not in aliases.values():
            aliases[result] = parameter
    return aliases
