"""What each torch function means to the probe, decided once by its name."""

from __future__ import annotations

import enum
import functools
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from autograd_probe.capture import internals

MOST_FUNCTIONS = 10_000


class Role(enum.Enum):
    OTHER = enum.auto()
    # The arithmetic through which a loss splits into terms
    SUM = enum.auto()
    SCALE = enum.auto()
    JOIN = enum.auto()
    KEEP = enum.auto()
    ASSIGN = enum.auto()
    # Functions that don't compute from their arguments' values as the others do
    FACTORY = enum.auto()
    ESCAPE = enum.auto()
    SPECIAL = enum.auto()


@dataclass(eq=False)
class Kind:
    name: str
    role: Role = Role.OTHER
    access: str = ""  # get, set or delete, for an attribute
    is_criterion: bool = False

    # Asked for at each call, where reading a member of an enum would be felt
    is_special: bool = field(init=False)
    is_factory: bool = field(init=False)
    is_arithmetic: bool = field(init=False)
    only_reads: bool = field(init=False)  # unless it is given `out=` or `inplace=True`

    def __post_init__(self) -> None:
        self.is_special, self.is_factory = self.role is Role.SPECIAL, self.role is Role.FACTORY
        self.only_reads = self.name in _READING
        self.is_arithmetic = self.role in (Role.SUM, Role.SCALE, Role.JOIN, Role.ASSIGN)

    @functools.cached_property
    def stem(self) -> str:
        """`add` for add, add_, __add__, __iadd__ and __radd__."""
        return _stem(self.name)


_READING = frozenset(
    """
    linear conv1d conv2d matmul relu gelu silu tanh sigmoid softmax dropout layer_norm add sub mul div sum mean cat
    stack view reshape transpose __getitem__ gru_cell lstm_cell
    """.split()
)
OTHER = Kind("")

_ROLES = {
    Role.SUM: "add sub subtract rsub",
    Role.SCALE: "mul multiply div divide truediv true_divide",
    Role.JOIN: "stack cat concat concatenate hstack vstack",
    Role.KEEP: "sum mean nansum neg negative pos to type type_as float double half bfloat16 cpu cuda clone contiguous "
    "view view_as reshape flatten squeeze unsqueeze expand",
    Role.ASSIGN: "setitem",
    Role.FACTORY: "tensor as_tensor asarray scalar_tensor zeros ones full empty new new_tensor new_zeros new_ones "
    "new_full new_empty zeros_like ones_like full_like empty_like rand_like randn_like randint_like",
    Role.ESCAPE: "item tolist numpy array",
    Role.SPECIAL: "backward grad requires_grad register_hook register_post_accumulate_grad_hook retain_grad "
    "set_grad_enabled deepcopy",
}
_ROLE_OF = {name: role for role, names in _ROLES.items() for name in names.split()}
_NUMBERS = frozenset({"__float__", "__int__", "__complex__"})
_QUIET = frozenset(
    """
    size dim ndimension numel nelement stride storage_offset element_size data_ptr untyped_storage get_device
    is_contiguous is_floating_point is_complex is_inference __len__ __hash__ __dir__ __repr__ __format__
    """.split()
)
_COMPUTED_ATTRIBUTES = frozenset({"T", "mT", "H", "mH", "real", "imag"})
_CRITERIA = ("_loss", "cross_entropy", "cross_entropy_with_logits", "kl_div")


class Kinds(dict[Any, Kind | None]):
    """None for a function that reads nothing but a tensor's description."""

    def __missing__(self, function: Any) -> Kind | None:
        kind = _kind_of(function)
        if len(self) < MOST_FUNCTIONS and "<locals>" not in getattr(function, "__qualname__", ""):
            self[function] = kind
        return kind


def _kind_of(function: Any) -> Kind | None:
    name = str(getattr(function, "__name__", "operation"))
    if name in ("__get__", "__set__", "__delete__"):
        attribute, access = getattr(function.__self__, "__name__", ""), name.strip("_")
        if attribute in _COMPUTED_ATTRIBUTES or (attribute, access) == ("data", "get"):
            return Kind(attribute, access=access)
        special = attribute in ("grad", "_grad", "data") or (attribute, access) == ("requires_grad", "set")
        return Kind(attribute.lstrip("_"), Role.SPECIAL, access) if special else None
    if name in _QUIET or name.startswith(internals.PROFILER_FUNCTIONS):
        return None
    if name in _NUMBERS:
        return Kind(name, Role.ESCAPE)
    role = Role.OTHER if name in ("__rtruediv__", "__rdiv__") else _ROLE_OF.get(_stem(name), Role.OTHER)
    return Kind(name, role, is_criterion=name.endswith(_CRITERIA))


def _stem(name: str) -> str:
    stem = name.strip("_")
    return stem[1:] if name.startswith(("__i", "__r")) and stem[1:] in _ROLE_OF and stem != "rsub" else stem


@functools.cache
def has_plain_form(name: str) -> bool:
    return name.endswith("_") and hasattr(Tensor, name[:-1])


KINDS = Kinds()
