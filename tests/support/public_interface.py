"""The interface that docs/api.md lists: its signatures, and where a backend's source goes beyond it."""

import argparse
import ast
import dataclasses
import inspect
import re

import stream_executor
import transfer
import xla_backend as xb
from stream_executor import dnn
from tests.support.repository import ROOT
from xla_backend.hlo.ir import Computation, Module
from xla_backend.runtime.profiling.profile import KernelProfile
from xla_backend.tools import cli

_MANUAL = ROOT / "docs" / "api.md"
_PUBLIC_PACKAGES = {package.__name__: package for package in (stream_executor, transfer, xb)}
_SUBPACKAGES = {"stream_executor": ["dnn"], "stream_executor.cuda": ["CudaExecutor"]}
_OURS = ("codegen", *_PUBLIC_PACKAGES)
_UNNAMED = {"a module": Module, "a computation": Computation, "a profiled kernel": KernelProfile}
"""Classes whose members are public, but not their names."""
_NAMESAKES = {
    "Compiler": {"platform"},
    "ElementType": {"kind"},
    "Executable": {"compile_seconds"},
    "Group": {"__init__"},
    "Instruction": {"dimensions", "element_type", "name", "rank"},
}
"""Internal members whose names the manual uses for something else."""


def _documented():
    return set(re.findall(r"\w+", " ".join(re.findall("`(.*?)`", _MANUAL.read_text()))))


def _signature(function):
    parameters = [x.replace(annotation=x.empty) for x in inspect.signature(function).parameters.values()]
    return re.sub(r"<[^<>]* at 0x\w+>", "...", str(inspect.Signature(parameters)))


def _own_members(kind):
    assigned = re.findall(r"\bself\.(\w+)(?=(?:, self\.\w+)*(?::[^=\n]*)? = )", inspect.getsource(kind))
    added = [name for name in assigned if not hasattr(kind, name)]
    return {*vars(kind), *vars(kind).get("__annotations__", ()), *added}


def _class_lines(kind, documented):
    fields = {x.name: x for x in dataclasses.fields(kind)} if dataclasses.is_dataclass(kind) else {}
    private = [base for base in kind.__bases__ if base.__name__.startswith("_")]
    bases = [x for base in kind.__bases__ for x in (base.__bases__ if base in private else [base])]
    names = set().union(*map(_own_members, [kind, *private])) - _NAMESAKES.get(kind.__name__, set())
    has_constructor = f"{kind.__name__}(" in _MANUAL.read_text() or inspect.isabstract(kind)
    yield f"({', '.join(base.__name__ for base in bases)})"
    for name in sorted(names & (documented | {"__call__", *["__init__"] * has_constructor})):
        member = inspect.getattr_static(kind, name, None)
        if name in fields:
            default = fields[name].default
            yield f".{name}" + ("" if default is dataclasses.MISSING else f" = {default!r}")
        elif inspect.isfunction(member) or isinstance(member, classmethod | staticmethod):
            is_required = getattr(member, "__isabstractmethod__", False)
            yield f".{name}{_signature(getattr(kind, name))}" + " required" * is_required
        else:
            yield f".{name}"


def _command_lines(command, parser):
    yield command
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for name, subparser in action.choices.items():
                yield from _command_lines(f"{command} {name}", subparser)
        elif action.dest != "help":
            yield f"{command} {' '.join(action.option_strings) or action.metavar}"


def signatures():
    """A line for each public function, class, member, variable and flag."""
    from stream_executor.cuda import CudaExecutor

    documented, lines = _documented(), []
    for package in (*_PUBLIC_PACKAGES.values(), dnn):
        for name in package.__all__:
            value = getattr(package, name)
            endings = _class_lines(value, documented) if isinstance(value, type) else [_signature(value)]
            lines += [f"{package.__name__}.{name}{ending}" for ending in endings]
    lines.append(f"stream_executor.cuda.CudaExecutor{_signature(CudaExecutor)}")
    for name, kind in _UNNAMED.items():
        lines += [f"{name}: {member}" for member in sorted(_own_members(kind) & documented)]
    lines += sorted(name for name in documented if name.startswith("XLA_BACKEND_"))
    return [*lines, *sorted(_command_lines("xla-backend", cli._parser()))]


def _members():
    """Of the public packages and their classes, documented or not."""
    exported = [getattr(package, name) for package in _PUBLIC_PACKAGES.values() for name in package.__all__]
    classes = [base for x in (*exported, *_UNNAMED.values()) if isinstance(x, type) for base in x.__mro__]
    classes = [x for x in classes if x.__module__.startswith(_OURS)]
    return {name for x in classes for name in (*vars(x), *vars(x).get("__annotations__", ()))}


def internal_uses(source, own_modules=(), is_built_in=False):
    """The modules and names of ours that it imports, uses or overrides, and that are not public.

    A backend that `is_built_in` lies below the package's root, so it takes public names from their modules.
    """
    internal_members = {name for name in _members() - _documented() if not name.startswith("__")}
    packages, found = _PUBLIC_PACKAGES | {"xb": xb, "dnn": dnn}, []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            found += [x.name for x in node.names if x.name.startswith(_OURS) and x.name not in packages]
        elif isinstance(node, ast.ImportFrom):
            if not node.level and node.module.startswith(_OURS) and node.module not in own_modules:
                public = packages[node.module].__all__ if node.module in packages else []
                if is_built_in and node.module.startswith("xla_backend."):
                    public = xb.__all__
                public = [*public, *_SUBPACKAGES.get(node.module, ())]
                found += [f"{node.module}.{x.name}" for x in node.names if x.name not in public]
        elif isinstance(node, ast.Attribute) and getattr(node.value, "id", None) in packages:
            found += [node.attr] * (node.attr not in packages[node.value.id].__all__)
        elif isinstance(node, ast.Attribute | ast.FunctionDef):
            name = node.attr if isinstance(node, ast.Attribute) else node.name
            found += [name] * (name in internal_members)
    return found


if __name__ == "__main__":
    print(*signatures(), sep="\n")
