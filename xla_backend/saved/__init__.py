"""Compiled programs that outlive their process: saved executables and the disk cache."""
