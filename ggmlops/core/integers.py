"""Counts of tiles, blocks and pieces."""


def ceil_div(n: int, size: int) -> int:
    """How many parts of that size hold `n`."""
    return -(-n // size)


def round_up(n: int, multiple: int) -> int:
    return ceil_div(n, multiple) * multiple


def power_of_two(n: int, least: int = 1) -> int:
    """The least that holds `n`."""
    return max(1 << (n - 1).bit_length(), least)
