"""Passes from HLO to HLO, one a file."""
