"""Which of a function's variables only pass over objects, read from its bytecode so that it works without source."""

import dis
import functools
import inspect
from types import CodeType


@functools.lru_cache(maxsize=1024)
def passing_names(code: CodeType) -> frozenset[str]:
    """Arguments and loop variables, unless the function also assigns to them."""
    stars = bool(code.co_flags & inspect.CO_VARARGS) + bool(code.co_flags & inspect.CO_VARKEYWORDS)
    passing = set(code.co_varnames[: code.co_argcount + code.co_kwonlyargcount + stars])
    assigned: set[str] = set()
    targets = 0  # of the loop that has just begun
    for instruction in dis.get_instructions(code):
        if instruction.opname == "FOR_ITER":
            targets = 1
        elif instruction.opname == "UNPACK_SEQUENCE" and targets:
            targets += instruction.argval - 1
        elif instruction.opname.startswith("STORE_") and instruction.opname not in ("STORE_ATTR", "STORE_SUBSCR"):
            names = instruction.argval if isinstance(instruction.argval, tuple) else (instruction.argval,)
            for name in names[: instruction.opname.count("STORE_")]:
                (passing if targets else assigned).add(name)
                targets = max(targets - 1, 0)
    return frozenset(passing - assigned)
