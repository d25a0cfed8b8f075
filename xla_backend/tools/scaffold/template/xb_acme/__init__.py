"""The acme device for JAX."""

from .backend import BACKEND

__all__ = ["BACKEND"]
