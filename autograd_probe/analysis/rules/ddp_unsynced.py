from __future__ import annotations

from autograd_probe import events
from autograd_probe.analysis.ledger import Applied
from autograd_probe.analysis.rules import Rule
from autograd_probe.analysis.wording import names_of, present, site, summary
from autograd_probe.report import Finding


class DdpUnsynced(Rule):
    code = "ddp-unsynced"
    rank = 20

    def setup(self) -> None:
        self._groups: list[Applied] = []

    def on_applied(self, event: Applied) -> None:
        # A backward that synchronises averages what earlier ones have left, too.
        if event.deposits and event.deposits[-1].synced is False and isinstance(event.step, events.Step):
            self._groups.append(event)

    def on_step(self, step: events.Step) -> None:
        if groups := self._groups:
            self._groups = []
            self.report_once(step.stack, lambda: self._finding(step, groups))

    def _finding(self, step: events.Step, groups: list[Applied]) -> Finding | None:
        parameters = self.session.unignored(self.code, (p for group in groups for p in group.parameters))
        if not parameters:
            return None
        return self.finding(
            "warning",
            f"{self.session.name_of(step.optimizer)}.step() applied gradients of {summary(parameters)} that DDP never averaged",
            sites=present(
                site(groups[0].deposits[-1].call.stack, "backward", "followed no synchronising forward"),
                site(step.stack, "step", "lets the ranks drift apart"),
            ),
            parameters=names_of(parameters),
            help=[
                "call the DDP wrapper, not its .module, and run the last forward and backward before a step outside no_sync()"
            ],
        )
