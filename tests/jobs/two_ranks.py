"""Runs a file of programs on two ranks, and reads what they left."""

import json
import sys

from job_support import PROGRAMS, finish, start

from autograd_probe import load
from autograd_probe.cli.comparison import Comparison


class TwoRanks:
    def __init__(self, program, folder):
        self.folder = folder
        processes = [start(sys.executable, PROGRAMS / program, folder=folder, RANK=str(rank)) for rank in (0, 1)]
        try:
            self.ends = [finish(process) for process in processes]
        finally:
            processes[1].kill()

    def reports(self, name):
        """Having checked that the probe changed no weight or error, and added no collective."""
        for plain, probed in self._outcomes(name):
            assert probed == plain
        return [load(self.folder / f"{name}-{rank}.json") for rank in (0, 1)]

    def weights(self, name):
        return [plain["weights"] for plain, _ in self._outcomes(name)]

    def stayed_in_step(self, name):
        first, second = self.weights(name)
        return first == second

    def shown(self, name):
        """What `show` says of the two reports before their findings, on one line."""
        reports = {f"{name}-{rank}.json": report for rank, report in enumerate(self.reports(name))}
        text = Comparison(reports).text(colour=False, loss=None, depth=None)
        return " ".join(text.partition("\n\n")[0].split())

    def raised(self, name):
        return any(plain["error"] for plain, _ in self._outcomes(name))

    def _outcomes(self, name):
        files = [self.folder / f"{name}-{rank}.outcome" for rank in (0, 1)]
        assert all(file.exists() for file in files), "\n".join(f"{e.returncode}: {e.stderr}" for e in self.ends)
        return [json.loads(file.read_text()) for file in files]


def both(*modules):
    return {f"{module}.{kind}" for module in modules for kind in ("weight", "bias")}


def layers(names):
    """Leaves out flat copies, and the names of the model and its wrapper."""
    weights = [name for name in names if name.endswith((".weight", ".bias"))]
    return {name.partition(".")[2].removeprefix("module.") for name in weights}


def cells(report, loss):
    fates = next(each for each in report.losses if each.name == loss).fates
    return {(fate.state, name) for fate in fates for name in layers(fate.parameters)}


def applied(report):
    """For each term, the parameters to which it was applied."""
    found = {}
    for update in report.updates:
        for parameter, terms in update.applied.items():
            for term in terms:
                found.setdefault(term, set()).add(parameter)
    return found
