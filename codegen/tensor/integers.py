"""Arithmetic on sizes and counts that are known while compiling."""


def ceil_divide(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def round_up(number: int, multiple: int) -> int:
    return ceil_divide(number, multiple) * multiple


def power_above(number: int) -> int:
    """The least power of two that is at least `number`."""
    return 1 << max(number - 1, 0).bit_length()


def power_below(number: int) -> int:
    """The greatest power of two that is at most `number`, or 1 if there is none."""
    return 1 << (max(number, 1).bit_length() - 1)
