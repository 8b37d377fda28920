"""What each function that reaches the mode means to the probe. That is worked out once for each function."""

from __future__ import annotations

import enum
import functools
import inspect
from typing import Any

from torch import Tensor

from autograd_probe.capture.internals.code import is_torchs

MOST_FUNCTIONS = 10_000


class Role(enum.Enum):
    OTHER = enum.auto()
    # The arithmetic through which a loss splits into terms
    SUM = enum.auto()
    SCALE = enum.auto()
    JOIN = enum.auto()  # stack, cat
    KEEP = enum.auto()  # reductions, casts and views, after which a term is still the same term
    ASSIGN = enum.auto()  # x[i] = ...
    # Functions that don't compute from their arguments' values as the others do
    FACTORY = enum.auto()  # zeros_like, tensor
    ESCAPE = enum.auto()  # item, numpy
    COLLECTIVE = enum.auto()  # all_gather, send
    SPECIAL = enum.auto()  # .grad, requires_grad_, register_hook


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# By stem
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
_ROLE_OF = {stem: role for role, stems in _ROLES.items() for stem in stems.split()}
# By name, where the stem would mislead
_ROLE_OF_NAME = {
    **dict.fromkeys(("__float__", "__int__", "__complex__"), Role.ESCAPE),
    **dict.fromkeys(("__rtruediv__", "__rdiv__"), Role.OTHER),
}
_DESCRIBING = _names("""
    size dim ndimension numel nelement stride storage_offset element_size data_ptr untyped_storage get_device
    is_contiguous is_floating_point is_complex is_inference __len__ __hash__ __dir__ __repr__ __format__
""")
_ONLY_READING = _names("""
    linear conv1d conv2d matmul relu gelu silu tanh sigmoid softmax dropout layer_norm add sub mul div sum mean cat
    stack view reshape transpose __getitem__ gru_cell lstm_cell to float contiguous clone flatten squeeze unsqueeze
    expand permute t T chunk split unbind neg pow __pow__ sqrt rsqrt exp log abs __rsub__ __matmul__ bmm einsum where
    log_softmax logsumexp topk gather masked_fill scaled_dot_product_attention __eq__ all any __bool__
""")
_AUGMENTED_ASSIGNMENTS = _names("""
    __iadd__ __isub__ __imul__ __idiv__ __itruediv__ __ifloordiv__ __imod__ __ipow__ __iand__ __ior__ __ixor__
    __ilshift__ __irshift__
""")
_CRITERIA = _names("""
    binary_cross_entropy binary_cross_entropy_with_logits cosine_embedding_loss cross_entropy cross_entropy_loss
    ctc_loss gaussian_nll_loss hinge_embedding_loss huber_loss kl_div l1_loss linear_cross_entropy margin_ranking_loss
    mse_loss multi_margin_loss multilabel_margin_loss multilabel_soft_margin_loss nll_loss poisson_nll_loss
    smooth_l1_loss soft_margin_loss triplet_margin_loss triplet_margin_with_distance_loss
""")
_CRITERIA_OF_SEVERAL_INPUTS = _names("""
    cosine_embedding_loss gaussian_nll_loss margin_ranking_loss triplet_margin_loss triplet_margin_with_distance_loss
""")
_INDEXING = _names("""
    getitem setitem gather take take_along_dim index_select index_add index_copy index_fill index_put index_reduce
    scatter scatter_add scatter_reduce masked_fill masked_select masked_scatter where repeat_interleave
""")
_TAKING_ONLY_A_DESCRIPTION = _names("to type_as view_as reshape_as expand_as")  # from any tensor after the first
_COMPUTED_ATTRIBUTES = _names("T mT H mH real imag")
_TORCH_NAMESPACES = _names("aten c10d _c10d_functional c10d_functional _c10d_functional_autograd")  # in torch.ops

# Groups of functions, to be compared with `Kind.torch_name`
REDUCTIONS = _names("mean sum nanmean nansum")
PENALTIES = _names("""
    pow square abs norm vector_norm sqrt mul neg log log1p log_sigmoid softplus max maximum min minimum clamp where
""")  # by stem; what a loss that is written by hand does to each element just before it is reduced
ELEMENTWISE_CRITERIA = _names("mse_loss l1_loss smooth_l1_loss huber_loss")
CRITERIA_OF_LOGITS = _names("cross_entropy binary_cross_entropy_with_logits multilabel_soft_margin_loss")
COPYING_FACTORIES = _names("tensor as_tensor asarray new_tensor new")
FACTORIES_FROM_NUMBERS = COPYING_FACTORIES | _names("scalar_tensor full new_full full_like")
METHODS_THAT_COPY_ONLY_THEIR_ARGUMENT = _names("new_tensor new")
DOT_PRODUCTS = _names("dot vdot inner matmul __matmul__ __rmatmul__ mv tensordot einsum linalg_vecdot")
ZEROS = _names("zeros zeros_like new_zeros")
UNINITIALISED = _names("empty empty_like empty_strided empty_permuted new_empty new_empty_strided")
COPYING_INTO = _names("copy_ _foreach_copy_")
ZEROING = _names("zero_ _foreach_zero_")
ZEROING_IF_GIVEN_ZERO = _names("fill_ mul_ __imul__ _foreach_mul_")
OVERWRITING = COPYING_INTO | ZEROING | _names("fill_ normal_ uniform_")  # nothing of the old value is left
RESHAPING_INPLACE = _names("unsqueeze_ squeeze_ t_ transpose_")
UPDATING_STATISTICS = _names("""
    batch_norm instance_norm native_batch_norm cudnn_batch_norm miopen_batch_norm _native_batch_norm_legit
    _batch_norm_with_update _batch_norm_impl_index
""")
REDUCING_COLLECTIVES = _names("""
    all_reduce all_reduce_ all_reduce_coalesced all_reduce_coalesced_ allreduce_ allreduce_coalesced_ reduce reduce_
    reduce_scatter reduce_scatter_ reduce_scatter_single reduce_scatter_tensor reduce_scatter_tensor_coalesced
    _reduce_scatter_base _reduce_scatter_base_
""")
# These fill other tensors than they send: their first argument, or for gather the second.
FILLING_COLLECTIVES = _names("""
    all_gather all_gather_single all_gather_into_tensor all_gather_coalesced gather scatter reduce_scatter
    reduce_scatter_single reduce_scatter_tensor all_to_all all_to_all_single
""")


class Kind:
    """A function as the probe sees it. Its facts are plain attributes, since each call asks for some of them."""

    def __init__(self, name: str, torch_name: str = "", role: Role = Role.OTHER, access: str = "") -> None:
        self.name = name  # for messages
        self.torch_name = torch_name  # for decisions; empty unless the function is torch's own
        self.stem = _stem(torch_name)  # add for add, add_, __add__, __iadd__ and __radd__
        self.role = role
        self.access = access  # get, set or delete, for an attribute
        self.is_special = role is Role.SPECIAL
        self.is_factory = role is Role.FACTORY
        self.is_arithmetic = role in (Role.SUM, Role.SCALE, Role.JOIN, Role.ASSIGN)
        self.is_criterion = torch_name in _CRITERIA
        self.takes_target = self.is_criterion and torch_name not in _CRITERIA_OF_SEVERAL_INPUTS  # after its input
        # Any of its tensors of integers or booleans may be an index. `dist.gather` only shares a name with such a one.
        self.takes_indices = self.stem in _INDEXING and role is not Role.COLLECTIVE
        self.reads_only_first = torch_name in _TAKING_ONLY_A_DESCRIPTION
        self.only_reads = torch_name in _ONLY_READING  # unless it is given `out=` or `inplace=True`
        # Torch's convention for names, which libraries follow too
        has_inplace_name = name.endswith("_") and not name.endswith("__")
        self.is_inplace = has_inplace_name or torch_name in _AUGMENTED_ASSIGNMENTS
        computes = role not in (Role.ASSIGN, Role.FACTORY, Role.ESCAPE, Role.SPECIAL) and not self.is_inplace
        self.is_repeatable = computes and bool(torch_name)  # its arguments' kinds decide whether it writes
        self.is_foreach = torch_name.startswith("_foreach_")
        self.is_collective = role is Role.COLLECTIVE

    @functools.cached_property
    def has_plain_form(self) -> bool:
        """Whether tensors have a method that does the same out of place, as `add` does for `add_`."""
        return self.torch_name.endswith("_") and hasattr(Tensor, self.torch_name[:-1])


def _stem(name: str) -> str:
    stem = name.strip("_")
    is_operator_variant = name.startswith(("__i", "__r")) and stem[1:] in _ROLE_OF
    if is_operator_variant and stem != "rsub":
        return stem[1:]
    return stem


def torch_kind(name: str) -> Kind:
    """Return the kind of the function of torch's that has this name."""
    torch_name = name.partition(".")[0]  # an operator's overload is called add.Tensor
    role = _ROLE_OF_NAME.get(name) or _ROLE_OF.get(_stem(name), Role.OTHER)
    return Kind(name, torch_name, role)


class Kinds(dict[Any, Kind | None]):
    """The kind of each function. It is None for one that reads nothing but a tensor's description, such as its size."""

    def __missing__(self, function: Any) -> Kind | None:
        kind = _kind_of(function)
        is_closure = "<locals>" in getattr(function, "__qualname__", "")  # it might keep a tensor alive
        if len(self) < MOST_FUNCTIONS and not is_closure:
            self[function] = kind
        return kind


def _kind_of(function: Any) -> Kind | None:
    name = str(getattr(function, "__name__", "operation"))
    if name in ("__get__", "__set__", "__delete__"):
        return _kind_of_attribute(getattr(function.__self__, "__name__", ""), name.strip("_"))
    namespace = _operator_namespace(function)
    if namespace == "profiler":
        return None
    if namespace is not None:
        is_own = namespace in _TORCH_NAMESPACES
    else:
        is_own = not inspect.isfunction(function) or is_torchs(function) or getattr(Tensor, name, None) is function
    if not is_own:
        return Kind(name)
    if name in _DESCRIBING:
        return None
    if getattr(function, "__module__", None) == "torch.distributed.distributed_c10d":
        return Kind(name, name, Role.COLLECTIVE)
    return torch_kind(name)


def _operator_namespace(function: Any) -> str | None:
    """Return aten for `torch.ops.aten.add` and its overloads, and None for what is not under `torch.ops`."""
    packet = getattr(function, "overloadpacket", function)
    qualified_name = getattr(packet, "_qualified_op_name", None)
    if not isinstance(qualified_name, str):
        return None
    return qualified_name.partition("::")[0]


def _kind_of_attribute(attribute: str, access: str) -> Kind | None:
    if attribute in _COMPUTED_ATTRIBUTES or (attribute, access) == ("data", "get"):
        return Kind(attribute, attribute, access=access)
    if attribute in ("grad", "_grad", "data") or (attribute, access) == ("requires_grad", "set"):
        name = attribute.lstrip("_")
        return Kind(name, name, Role.SPECIAL, access)
    return None


KINDS = Kinds()
UNSEEN = Kind("")  # of an operation that ran where the probe could not see it
