"""Makes JAX lower for our platforms as it does for `cpu`, except where the generic form suits us better."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import sys
import threading
from collections.abc import Callable
from typing import Any

from jax._src import lib
from jax._src.interpreters import mlir

from xla_backend.runtime.jax_internals import (
    callbacks,
    cudnn_attention,
    inspections,
    platform_names,
    rule_adapters,
)
from xla_backend.runtime.jax_internals.rule_parameters import CHANGES

_PREFER_GENERIC = frozenset(
    {
        # The rule for `cpu` rolls the rounds into a loop, which does not fuse.
        "threefry2x32",
        # It is the generic rule, but would bring that loop along.
        "random_gamma",
        # It multiplies complex numbers with three real convolutions, which loses accuracy.
        "conv_general_dilated",
        # It rejects most dot algorithms, whose rounding of the operands we honour.
        "dot_general",
        # It pads the operand first, to avoid a crash of XLA's.
        "select_and_scatter_add",
        # It loops over the elements, and so does not vectorise.
        "random_gamma_grad",
    }
)
"""The primitives whose rule for `cpu` we pass over. Most others call LAPACK, sparse kernels or Python."""

_PLAIN_ON_CPU = frozenset({"erfc"})
"""Those whose rule for `cpu` we take, since it avoids `exp2`, but whose parts get our own rules."""

_PREFER_GPU = frozenset({"logistic", "lgamma", "digamma"})
"""Those whose rule of plain ops keeps subnormals, as we do. JAX registers it for GPUs alone."""

_PREFER_DOUBLES = frozenset({"digamma"})
"""Those among them that a CPU computes several times as fast in f64 as in pairs of f32."""

_ONLY_GPU = frozenset({"pbroadcast"})
"""Those whose one rule is plain StableHLO, which XLA runs only on GPUs."""

_PLAIN_GPU = "oneapi"
"""The GPU platform for which no library call replaces those rules."""

_jax_platform_names: set[str] = set()
"""The platforms for which JAX is fully prepared."""
_lock = threading.Lock()


def install(jax_platform_name: str) -> None:
    """Prepare JAX for a platform. Nothing changes for any other, and a second call does nothing.

    Custom calls need no preparation: `call_targets` looks them up when a program is compiled.
    """
    with _lock:
        if jax_platform_name in _jax_platform_names:
            return
        if not _jax_platform_names:
            callbacks.install(_jax_platform_names)
            cudnn_attention.install(_jax_platform_names)
            inspections.install()
            _extend_rules_chosen_while_lowering()
        tables = mlir._platform_specific_lowerings
        tables[jax_platform_name] = _Rules(jax_platform_name, tables[jax_platform_name])
        if jax_platform_name not in mlir._platforms_with_donation:
            mlir._platforms_with_donation.append(jax_platform_name)
        _jax_platform_names.add(jax_platform_name)


def _registered(platform: str, primitive: Any) -> Any:
    """The rule that was registered for a platform, whether or not we use it."""
    return dict.get(mlir._platform_specific_lowerings[platform], primitive)


@functools.cache
def _belongs_to_jax(primitive: Any) -> bool:
    modules = [module for name, module in list(sys.modules.items()) if name.startswith("jax.")]
    return any(value is primitive for module in modules for value in list(vars(module).values()))


class _Rules(dict[Any, Any]):
    """The lowering rules that were registered for a platform, by primitive.

    Whoever looks one up gets the rule that we use, which may be another platform's and registered later.
    """

    def __init__(self, platform: str, registered: dict[Any, Any]) -> None:
        super().__init__(registered)
        self._platform = platform
        self._own_name = platform_names.preferred_names(platform)[0]

    def get(self, primitive: Any, default: Any = None) -> Any:
        entry = _registered(self._own_name, primitive) or self._inherited(primitive)
        return default if entry is None else entry

    def _inherited(self, primitive: Any) -> Any:
        generic, for_cpu = mlir._lowerings.get(primitive), _registered("cpu", primitive)
        for_cuda = _registered("cuda", primitive) if self._own_name == "xb_cuda" else None
        # JAX's own rules for `cuda` are written for XLA, so they are the last resort.
        if for_cuda and not ((generic or for_cpu) and _belongs_to_jax(primitive)):
            return for_cuda
        if generic and primitive.name in _PREFER_GENERIC:
            return None
        if (generic and primitive.name in _PREFER_GPU) or primitive.name in _ONLY_GPU:
            entry = _registered(_PLAIN_GPU, primitive)
            prefers_doubles = self._own_name == "xb_cpu" and primitive.name in _PREFER_DOUBLES
            return _through_doubles(entry) if entry and prefers_doubles else entry
        if primitive.name in _PLAIN_ON_CPU:
            return for_cpu
        if for_cpu:
            entry = self._adapted(for_cpu, rule_adapters.lower_as_cpu)
            return _portable(entry, for_cuda or generic) if self._platform == "cuda" else entry
        if generic and primitive.name in rule_adapters.ADAPTERS:
            return self._adapted(generic, rule_adapters.ADAPTERS[primitive.name])
        return None

    def _adapted(self, entry: Any, adapter: Callable[..., Any]) -> Any:
        return dataclasses.replace(entry, rule=functools.partial(adapter, entry.rule, self._platform))

    def __contains__(self, primitive: object) -> bool:
        return self.get(primitive) is not None

    def __getitem__(self, primitive: Any) -> Any:
        entry = self.get(primitive)
        if entry is None:
            raise KeyError(primitive)
        return entry


def _through_doubles(entry: Any) -> Any:
    """The rule, told to compute f32 in f64 if this version of JAX can."""
    if "use_f64_for_f32" not in inspect.signature(entry.rule).parameters:
        return entry
    return dataclasses.replace(entry, rule=functools.partial(entry.rule, use_f64_for_f32=True))


def _portable(entry: Any, of_jax: Any) -> Any:
    """A rule of `cpu`'s that gives way to JAX's own for `cuda` in an export, which XLA may have to run.

    That one calls JAX's CUDA plugin, so without the plugin nobody here could run the export.
    """
    if of_jax is None or lib.cuda_versions is None:
        return entry

    def rule(ctx: Any, /, *operands: Any, **params: Any) -> Any:
        chosen = of_jax if ctx.module_context.lowering_parameters.for_export else entry
        return chosen.rule(ctx, *operands, **params)

    return dataclasses.replace(entry, rule=rule)


def _extend_rules_chosen_while_lowering() -> None:
    """Add our platforms to the tables of rules that JAX makes as it lowers, as for `platform_dependent`."""
    lower = mlir.lower_per_platform

    @functools.wraps(lower)
    def lower_per_platform(
        ctx: Any, description: str, platform_rules: Any, default_rule: Any, *rest: Any, **params: Any
    ) -> Any:
        ours = {}
        for platform in _jax_platform_names.intersection(ctx.module_context.platforms):
            if description in CHANGES:
                params |= CHANGES[description](platform, params)
            if rule_adapters.loses_tolerance(description, params):
                ours[platform] = rule_adapters.lower_with_tolerance
            elif closest := platform_names.closest_name(platform, platform_rules, default_rule is not None):
                ours[platform] = platform_rules[closest]
        return lower(ctx, description, platform_rules | ours, default_rule, *rest, **params)

    mlir.lower_per_platform = lower_per_platform
