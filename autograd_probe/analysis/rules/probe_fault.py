from __future__ import annotations

from autograd_probe import events
from autograd_probe.analysis.rules import Rule


class ProbeFault(Rule):
    code = "probe-fault"
    rank = -1

    def on_fault(self, event: events.Fault) -> None:
        self.session.is_damaged = True
        finding = self.finding(
            "note",
            f"the probe itself failed, and your program went on unharmed: {event.text}",
            notes=["it may have missed events, so from here on it gives no warnings, and its tables may have gaps"],
            help=["please report this; with AUTOGRAD_PROBE_RAISE=1 in the environment it raises, with a traceback"],
        )
        self.report_once(None, lambda: finding)
