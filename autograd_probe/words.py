"""Counts, sizes and names, as findings and views both write and match them."""

import fnmatch


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" + ("" if count == 1 else "es" if noun.endswith("s") else "s")


def byte_size(size: int) -> str:
    for power, unit in ((30, "GiB"), (20, "MiB"), (10, "KiB")):
        if size >> power:
            return f"{min(size, 2**80) / 2**power:.1f} {unit}"  # a damaged report's size may not fit a float
    return f"{size} B"


def is_named(name: str, pattern: str) -> bool:
    """Whether the pattern matches the name, or a module above it. A bracket in it is a subscript."""
    pattern = pattern.replace("[", "[[]")
    return fnmatch.fnmatchcase(name, pattern) or fnmatch.fnmatchcase(name, f"{pattern}.*")
