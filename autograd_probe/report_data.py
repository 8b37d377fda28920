"""A report's records. They are plain data that mirror the JSON format key for key.

Analysis fills them in and the views read them. Users get the subclasses in `report.py`, which print and save.
"""

from dataclasses import dataclass, field
from typing import Literal

FORMAT = 1
ENDINGS = (".json", ".html", ".svg", ".png", ".dot", ".md", ".txt")
SEVERITIES = ("error", "warning", "note")
GRADES = (
    "seen",  # it was recorded, or measured on values
    "probable",  # it was inferred, and the message is worded so
    "unknown",  # the cause was not seen; the notes say why, and the help how to find out
)

# What became of a loss's gradient for a parameter. Where iterations differ, the earliest in this list is shown.
STATES = (
    "applied",  # a step used it; `by` is the optimizer
    "zero",  # a step used it, but it was exactly zero whenever it was checked
    "skipped",  # a gradient scaler skipped every step that would have; `by` is the optimizer
    "cleared",  # at `site`, before any step
    "waiting",  # still in .grad, or returned by grad() and not applied
    "maybe-zero",  # the only path leads through a slice of a stack
    "weight-0",  # the term is multiplied by zero
    "excluded",  # there is a path, but backward(inputs=...) at `site` left the parameter out
    "reached",  # there is a path, but backward raised before the gradient arrived
    "unknown",  # the probe did not follow the gradient there; `reason` says why
    "through",  # the gradient passes through the module, whose parameter is frozen
    "cut",  # the parameter fed the loss, but `site` cut the path
    "frozen",  # the parameter fed the loss and is frozen, and no gradient passes its module
)
STATE_RANKS = {state: rank for rank, state in enumerate(STATES)}
REACHING_STATES = frozenset({"applied", "zero", "skipped", "cleared", "waiting", "maybe-zero", "weight-0", "reached"})


@dataclass
class Excerpt:
    """An excerpt is one line of source. `start` and `end` are the character columns to underline in `source`."""

    file: str
    line: int
    source: str = ""  # empty where the source is missing
    start: int = 0
    end: int = 0


@dataclass
class Site(Excerpt):
    """A site is the innermost line of the user's code at which something happened, and the part that it played."""

    role: str = ""
    label: str = ""  # what happened here; shown beside the underline
    module: str = ""  # the module that was running
    library: Excerpt | None = None  # a deeper line in a package other than torch
    library_leads: bool = False  # this line only sets a library's training going, so the views show `library` for it


@dataclass
class PathNode:
    """A path node is one stop on the way from a loss to the place where backward failed."""

    id: int
    kind: str  # loss, operation, skipped (several operations), saved, freed, write, backward or cut
    label: str
    detail: str = ""  # such as "saved net.weight [3, 5] at version 1"
    site: Site | None = None
    next: list[int] = field(default_factory=list)  # where gradient goes; for a write or backward, the node it hit


@dataclass
class Change:
    """A change puts `text` in place of a file's lines from `line` to `end_line`, both included."""

    file: str
    line: int
    end_line: int  # one less than `line` for an insertion before that line
    text: str  # whole lines, each with its indentation and its newline; empty for a removal


@dataclass
class Edit:
    """An edit is one repair as data. Its changes are made together, and all count the lines of the unchanged files."""

    title: str  # the prose of its entry in `help`
    safe: bool = False  # it is the only reading of the author's intent
    changes: list[Change] = field(default_factory=list)  # sorted by file and line; none overlap


@dataclass
class Finding:
    """A finding is one error, warning or note, with the lines behind it."""

    code: str
    severity: str  # error, warning or note
    message: str
    sites: list[Site] = field(default_factory=list)  # in the order in which they ran
    parameters: list[str] = field(default_factory=list)
    losses: list[str] = field(default_factory=list)
    help: list[str] = field(default_factory=list)  # prose; lines after an entry's first are code to paste
    notes: list[str] = field(default_factory=list)  # explain, where `help` proposes
    path: list[PathNode] = field(default_factory=list)
    grade: str = "seen"  # one of GRADES: how well its cause is known
    edits: list[Edit] = field(default_factory=list)  # the likeliest first; the code in `help` is made from them
    command: str = ""  # it tries those edits on the program
    iteration: int | None = None  # the one in which it was found; None for a verdict on the whole run


@dataclass
class Fate:
    """A fate says what became of one loss's gradient for some parameters."""

    state: str  # one of STATES
    parameters: list[str] = field(default_factory=list)
    by: str = ""
    site: Site | None = None
    reason: str = ""  # why the state is unknown, and how to find out


@dataclass
class Loss:
    """This is a loss, or a term of one. A parameter that is in none of its fates had nothing to do with it."""

    name: str
    terms: list[str] = field(default_factory=list)
    reaches: list[str] = field(default_factory=list)
    norms: dict[str, float] = field(default_factory=dict)  # by parameter; finite values only
    root: bool = True  # backward was called on it; it may also be a term of another loss
    site: Site | None = None
    fates: list[Fate] = field(default_factory=list)  # a parameter is in several only if several optimizers apply it
    not_measured: str = ""  # why measure=True gave no norms
    subtracted: list[str] = field(default_factory=list)  # the terms that have a minus sign
    nan_norms: list[str] = field(default_factory=list)  # the parameters whose norm is NaN, which JSON has no number for
    infinite_norms: list[str] = field(default_factory=list)


@dataclass
class Update:
    """An update says which gradients one optimizer applied."""

    optimizer: str  # "by hand" for updates that no optimizer makes
    applied: dict[str, list[str]] = field(default_factory=dict)  # parameter: the finest terms
    type: str = ""
    steps: int = 0
    skipped: int = 0
    unknown: list[str] = field(default_factory=list)  # parameters for which it applied gradient of unknown origin


@dataclass
class Module:
    name: str
    type: str = ""
    parent: str = ""  # empty for an outermost module; a child's name need not start with its parent's
    saved_tensors: int = 0  # with deep=True: what its own operations held, in the backward for which that was most
    saved_bytes: int = 0


@dataclass
class Parameter:
    name: str
    module: str = ""  # empty for a tensor that no module holds
    shape: list[int] = field(default_factory=list)
    optimizers: list[str] = field(default_factory=list)  # those that own it
    trainable: bool | None = None  # it required grad while its model was in use; None if that is not known


@dataclass
class Edge:
    """Gradient flows from `source` to `target` with no other parameter's module in between; shortcuts are left out.

    Both are the module that directly holds a parameter, or a parameter that no module holds. An empty `source`
    stands for the losses themselves.
    """

    source: str
    target: str
    losses: list[str] = field(default_factory=list)  # the finest terms
    cut: Site | None = None  # the value came this way, but the gradient stops at this line
    freed: bool = False  # backward failed because the graph at `target` had been freed
    unknown: list[str] = field(default_factory=list)  # the terms that may come this way, but were not followed


@dataclass
class Overlap:
    """An overlap holds the dot products of two terms' gradients, from which the views work out cosines."""

    losses: list[str]
    dots: dict[str, float] = field(default_factory=dict)  # by parameter
    norms: dict[str, dict[str, float]] = field(default_factory=dict)  # of a loss that has been measured again since


@dataclass
class Moment:
    """A moment is one entry of the timeline."""

    kind: str  # forward, backward, grad, clear, step, skip or write
    subject: str  # the module, loss, optimizer or tensor
    detail: str = ""  # such as "frees encoder, head" or "retains the graph"
    site: Site | None = None
    repeats: int = 1
    role: str = ""  # its part in the error that ended the iteration: saved, write, freed or raised


@dataclass
class Iteration:
    """This stands for all the iterations that looked alike."""

    moments: list[Moment] = field(default_factory=list)
    first: int = 0  # the number of the first, from 0
    count: int = 1


Value = float | Literal["nan", "inf"] | None  # JSON has no number for those two; None was not read
Series = list[Value]


@dataclass
class History:
    """A history holds what was read in the sampled iterations. Each series has a value for each of them."""

    iterations: list[int] = field(default_factory=list)
    losses: dict[str, Series] = field(default_factory=dict)  # the weighted value of each loss and term
    gradients: dict[str, Series] = field(default_factory=dict)  # by module and row: the norm that the step found
    updates: dict[str, Series] = field(default_factory=dict)  # likewise: the update's norm over that of the weights
    shares: dict[str, dict[str, Series]] = field(default_factory=dict)  # by term, then by row: its gradient's norm


@dataclass
class Saved:
    """This is the memory that one line kept for backward in one module. A storage counts where it was first saved."""

    site: Site | None = None  # None if the line ran unseen
    module: str = ""
    bytes: int = 0
    tensors: int = 0  # storages, to be exact
    freed: Site | None = None  # the backward that freed them
    retained: Site | None = None  # the backward that ran through them with retain_graph=True


@dataclass
class Digest:
    """A digest sums up the trainable weights that one rank has whole, as they were at the start of an iteration."""

    iteration: int
    norms: dict[str, float] = field(default_factory=dict)  # by parameter; finite values only
    checksums: dict[str, int] = field(default_factory=dict)  # equal for equal bits


@dataclass
class Report:
    """A report holds everything that a probe saw."""

    findings: list[Finding] = field(default_factory=list)
    losses: list[Loss] = field(default_factory=list)
    updates: list[Update] = field(default_factory=list)
    modules: list[Module] = field(default_factory=list)  # parents before their children
    parameters: list[Parameter] = field(default_factory=list)
    edges: list[Edge] = field(default_factory=list)
    overlaps: list[Overlap] = field(default_factory=list)
    timeline: list[Iteration] = field(default_factory=list)
    iterations: int = 0
    limits: list[str] = field(default_factory=list)  # what was dropped or could not be seen
    rank: int | None = None
    versions: dict[str, str] = field(default_factory=dict)
    gaps: list[str] = field(default_factory=list)  # those of the limits that may have hidden a cell or a finding
    memory: list[Saved] = field(default_factory=list)  # for the largest backward, or when memory ran out
    history: History = field(default_factory=History)
    checked: list[str] = field(default_factory=list)  # what was looked for, and in how many iterations
    digests: list[Digest] = field(default_factory=list)  # in a process group: the first, and the latest few
    unrecorded: int = 0  # iterations through which steps="auto" slept
