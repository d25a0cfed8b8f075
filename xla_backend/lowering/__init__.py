"""Fused HLO to kernel expressions: one rule per op, shared by every backend."""
