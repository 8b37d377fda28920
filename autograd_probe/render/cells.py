"""The cells of the flow table say what became of each loss's gradient for each parameter."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import NamedTuple

from autograd_probe.render.columns import Column
from autograd_probe.render.locations import brief_location, only_file
from autograd_probe.report_data import REACHING_STATES, STATE_RANKS, Fate, Report

# How a state is written, where that differs from its name.
WORDS = {"maybe-zero": "may be zero", "weight-0": "weight 0", "unknown": "not followed", "through": "through, frozen"}
PLACED_STATES = ("cut", "cleared", "excluded")  # their cells name a line
MEANINGS = {
    "applied": "a step used the gradient",
    "zero": "there is a path, but the gradient was exactly zero whenever it was checked",
    "skipped": "the gradient scaler skipped every step",
    "cleared": "the gradient was cleared before any step",
    "waiting": "the gradient arrived and no step has used it",
    "maybe-zero": "the only path leads through a slice of a stack; measure=True tells",
    "weight-0": "the term is multiplied by zero",
    "excluded": "backward(inputs=...) left it out",
    "reached": "there is a path, but backward raised first, or what came next was not seen",
    "unknown": "the probe could not see whether the gradient gets there",
    "through": "gradient passes through the module, whose parameters are frozen",
    "cut": "it fed the loss, but that line cut the path",
    "frozen": "it fed the loss and is frozen; no gradient passes it",
}
# A mark stands beside the word, so that a state never depends on colour alone.
MARKS = {
    "applied": "✓",
    "zero": "0",
    "skipped": "↷",
    "cleared": "✕",
    "waiting": "○",
    "maybe-zero": "≈",
    "weight-0": "∅",
    "excluded": "⊘",
    "reached": "!",
    "unknown": "?",
    "through": "❄\ufe0e",  # the selector asks for the plain glyph, not the emoji
    "cut": "✂\ufe0e",
    "frozen": "❄\ufe0e",
}


class Outcome(NamedTuple):
    """One thing that happened to a gradient."""

    state: str  # one of report_data.STATES
    by: str  # the optimizer, if a step is involved
    place: str  # the line that stopped the gradient, if one did


class Cell(NamedTuple):
    """What became of one column's gradient. A column of several losses can have several outcomes."""

    outcomes: tuple[tuple[Outcome, int], ...] = ()  # the best first, each with the number of losses that have it
    size: int = 1  # the number of losses in the column

    @property
    def state(self) -> str:
        """The state of the best outcome. It is empty if the column has nothing to do with the parameter."""
        if not self.outcomes:
            return ""
        best, _ = self.outcomes[0]
        return best.state

    def text(self, optimizers: tuple[str, ...]) -> str:
        """Write the cell for a row with these optimizers. It names one only if there are several."""
        return self.words(names_optimizer=len(optimizers) > 1)

    def words(self, names_optimizer: bool) -> str:
        phrases = []
        for (state, by, place), count in self.outcomes:
            phrase = WORDS.get(state, state)
            if by and names_optimizer:
                phrase += f" by {by.removeprefix('by ')}"
            if place:
                phrase += f", {place}"
            if count < self.size:
                phrase += f" ({count} of {self.size})"
            phrases.append(phrase)
        return "; ".join(phrases) or "-"


@dataclass(frozen=True, eq=False)
class Routing:
    """One parameter's line of the flow table: a cell for each column, and the optimizers that own or step it.

    Parameters whose lines are equal share one object, so routings are compared by identity, which costs nothing.
    """

    cells: tuple[Cell, ...]
    optimizers: tuple[str, ...]

    @property
    def gets_gradient(self) -> bool:
        return any(cell.state in REACHING_STATES for cell in self.cells)


def home_file(report: Report) -> str:
    """Return the file that a bare line number means: the one that makes all the root losses, if one does."""
    return only_file(loss.site for loss in report.losses if loss.root)


def routings(report: Report, columns: list[Column]) -> dict[str, Routing]:
    """Return the routing of each parameter, by the parameter's name."""
    home = home_file(report)
    entries: list[tuple[int, Outcome]] = []  # a column's index and an outcome, for each fate
    positions: dict[str, list[int]] = defaultdict(list)  # of each parameter's entries
    for index, column in enumerate(columns):
        for loss in column.losses:
            for fate in loss.fates:
                for name in fate.parameters:
                    positions[name].append(len(entries))
                entries.append((index, _outcome(fate, home)))

    owners = {parameter.name: parameter.optimizers for parameter in report.parameters}
    # Thousands of parameters have the same entries, so each routing is worked out once.
    by_entries: dict[object, Routing] = {}
    shared: dict[object, Routing] = {}
    found = {}
    for name in owners | positions:
        own_positions = tuple(positions.get(name, ()))
        optimizers = tuple(owners.get(name, ()))
        key = (own_positions, optimizers)
        if key not in by_entries:
            routing = _routing([entries[position] for position in own_positions], optimizers, columns)
            by_entries[key] = shared.setdefault((routing.cells, routing.optimizers), routing)
        found[name] = by_entries[key]
    return found


def _outcome(fate: Fate, home: str) -> Outcome:
    place = ""
    if fate.site and fate.state in PLACED_STATES:
        place = brief_location(fate.site, home)
    return Outcome(fate.state, fate.by, place)


def _routing(entries: list[tuple[int, Outcome]], owners: tuple[str, ...], columns: list[Column]) -> Routing:
    by_column: dict[int, Counter[Outcome]] = defaultdict(Counter)
    for index, outcome in entries:
        by_column[index][outcome] += 1
    cells = [Cell()] * len(columns)
    for index, counts in by_column.items():
        outcomes = tuple((outcome, counts[outcome]) for outcome in sorted(counts, key=_best_first))
        cells[index] = Cell(outcomes, len(columns[index].losses))
    steppers = [outcome.by for _, outcome in entries if outcome.by]
    return Routing(tuple(cells), tuple(dict.fromkeys([*owners, *steppers])))


def _best_first(outcome: Outcome) -> tuple[int, Outcome]:
    return STATE_RANKS.get(outcome.state, len(STATE_RANKS)), outcome
