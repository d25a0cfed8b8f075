"""The exceptions that the compiler and runtime raise."""


class Error(Exception):
    """The base of all our errors."""


class InvalidArgumentError(Error, ValueError):
    """A malformed module, or an argument or option that does not fit."""


class UnsupportedError(Error, NotImplementedError):
    """A valid op, type or feature that the platform lacks."""


class ExecutionError(Error, RuntimeError):
    """A failure while a program ran."""


class InternalError(Error, RuntimeError):
    """A fault of the compiler itself."""
