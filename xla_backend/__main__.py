"""`python -m xla_backend` is the command line."""

from xla_backend.support.name_clashes import check_package_names

if __name__ == "__main__":
    check_package_names()
    from xla_backend.tools.cli import main

    raise SystemExit(main())
