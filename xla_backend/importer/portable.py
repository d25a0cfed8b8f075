"""Any source as a StableHLO portable artifact, which later versions of StableHLO promise to read."""

from __future__ import annotations

from jaxlib import _jax
from jaxlib.mlir.dialects import stablehlo

from xla_backend.importer import parsing
from xla_backend.importer.bindings import bytecode_of, reporting
from xla_backend.support.errors import UnsupportedError


def portable_artifact(source: str | bytes, is_trusted: bool) -> bytes:
    """The artifact for a version some weeks old, so that the jaxlib before this one reads it too."""
    requirement = stablehlo.StablehloCompatibilityRequirement.WEEK_4
    version = stablehlo.get_version_from_compatibility_requirement(requirement)
    with parsing.borrowed_context(len(source)):
        bytecode = bytecode_of(parsing.parse(source, is_trusted))
        with reporting("the module has no portable form", UnsupportedError):
            return _jax.mlir.serialize_portable_artifact(bytecode, version, True)
