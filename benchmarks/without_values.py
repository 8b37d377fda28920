"""Takes the checks on values and the history out of the probe, so that a benchmark can tell what they cost."""

import contextlib
import math
from unittest import mock

from autograd_probe import recording
from autograd_probe.analysis import session
from autograd_probe.analysis.history import History as HistoryRecord
from autograd_probe.analysis.rules import all_rules
from autograd_probe.capture import assembly
from autograd_probe.capture.checks.frozen_weights import FrozenWeights
from autograd_probe.capture.checks.history import History
from autograd_probe.capture.checks.registry import CHECKS
from autograd_probe.capture.checks.stale_casts import StaleCasts
from autograd_probe.capture.checks.stray_weights import StrayWeights
from autograd_probe.capture.checks.term_values import TermValues
from autograd_probe.capture.checks.unchanged_weights import UnchangedWeights
from autograd_probe.capture.checks.zero_gradients import ZeroGradients
from autograd_probe.capture.state.sampling import Sampling
from autograd_probe.capture.tracking import arithmetic, op_records
from autograd_probe.capture.tracking.summand_values import SummandValues
from autograd_probe.capture.wrappers import places

VALUE_CHECKS = {FrozenWeights, History, StaleCasts, StrayWeights, TermValues, UnchangedWeights, ZeroGradients}
VALUE_CODES = {
    "dominant-term",
    "frozen-changed",
    "ineffective-clip",
    "nonfinite-update",
    "opposed-terms",
    "stale-cast",
    "suspect-loss",
    "unchanged-weights",
    "uneven-gradient",
    "zero-gradient",
}
HANDLER_POSITIONS = {}  # a session with fewer rules can't use the cache of the others


def nothing(*_):
    return None


@contextlib.contextmanager
def without_values():
    """A probe that is made in here samples nothing, runs none of those checks or rules, and logs no trends."""
    other_rules = [rule for rule in all_rules() if rule.code not in VALUE_CODES]
    replacements = [
        (assembly, "CHECKS", [check for check in CHECKS if check not in VALUE_CHECKS]),
        (session, "all_rules", lambda: other_rules),
        (session, "_HANDLER_POSITIONS", HANDLER_POSITIONS),
        (Sampling, "follow_clock", nothing),
        (Sampling, "go_to", nothing),
        (Sampling, "is_due_for", nothing),
        (SummandValues, "note", nothing),
        (HistoryRecord, "on_step", nothing),
        (places, "CLIPS", []),
        (op_records, "suspicion_of", nothing),
        (arithmetic, "all_pairs_in", nothing),
        (recording, "RUN_WITH_TRENDS", math.inf),
    ]
    with contextlib.ExitStack() as stack:
        for owner, name, replacement in replacements:
            stack.enter_context(mock.patch.object(owner, name, replacement))
        yield
