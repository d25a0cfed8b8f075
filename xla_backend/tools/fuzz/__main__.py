"""Runs the fuzzer. Its code lies apart, because a worker cannot import functions from `__main__`."""

from xla_backend.tools.fuzz import main

if __name__ == "__main__":
    raise SystemExit(main())
