"""Cost records other than the built-in ones."""


def scaled(section, factor):
    """A section with every whole number scaled by a power of two, so that powers of two stay so."""

    def scale(value):
        if isinstance(value, tuple):
            return tuple(map(scale, value))
        return max(1, int(value * factor)) if isinstance(value, int) else value

    return type(section)(*map(scale, section))
