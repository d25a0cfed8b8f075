"""Names that are valid in both C and C++."""

from __future__ import annotations

import re
from collections.abc import Iterable

from xla_backend.support.errors import InvalidArgumentError
from xla_backend.support.validation import require

_KEYWORDS = """
    alignas alignof and and_eq asm auto bitand bitor bool break case catch char char8_t char16_t char32_t
    class co_await co_return co_yield compl concept const const_cast consteval constexpr constinit continue
    decltype default delete do double dynamic_cast else enum explicit export extern false float for friend
    goto if inline int long mutable namespace new noexcept not not_eq nullptr operator or or_eq private
    protected public register reinterpret_cast requires restrict return short signed sizeof static
    static_assert static_cast struct switch template this thread_local throw true try typedef typeid
    typename typeof typeof_unqual union unsigned using virtual void volatile wchar_t while xor xor_eq
"""
_RESERVED = frozenset(_KEYWORDS.split())
_MACROS = (
    "I NULL EOF NAN INFINITY complex errno far i386 imaginary linux near noreturn stderr stdin stdout unix"
)
_TAKEN = _RESERVED | {*_MACROS.split(), "workspace", "arguments_", "results_"}
"""What a parameter of the typed wrapper cannot be called."""
_FROM_STDINT = r"u?int\w*_t|[A-Z][A-Z0-9_]*_(MAX|MIN|WIDTH)"
_INCLUDED = frozenset({"float", "math", "stddef", "stdint"})
"""The C library's headers that generated code includes."""
_LONGEST_NAME = 200


def check_identifier(name: object) -> None:
    if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]*", name) or name in _RESERVED:
        raise InvalidArgumentError(
            f"the name {name!r} is no C identifier: use a letter, then letters, digits and _, and no keyword"
        )


def check_library_name(name: str) -> None:
    """Check the name of a build, which its files have too."""
    check_identifier(name)
    require(len(name) <= _LONGEST_NAME, "name", f"at most {_LONGEST_NAME} characters long", name)
    if name.lower() in _INCLUDED:
        raise InvalidArgumentError(f"the name {name!r} is taken: its header would hide C's own")


def parameter_names(paths: Iterable[str], library: str, entry: str) -> list[str]:
    """Distinct names for paths such as `params['w'][0]`, none of which is a type, a macro or the entry."""
    defined = re.compile(rf"{entry}|{library.upper()}_[A-Z0-9_]+|{_FROM_STDINT}")
    names: dict[str, None] = {}
    for path in paths:
        name = "_".join(re.findall(r"[A-Za-z0-9]+", path))
        if not name[:1].isalpha() or defined.fullmatch(name):
            name = f"arg_{name}"
        while name in names or name in _TAKEN:
            name += "_" if not name.endswith("_") else str(len(names))
        names[name] = None
    return list(names)
