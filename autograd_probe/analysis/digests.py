"""Keeps the digests of the weights by which `show` compares ranks."""

import math

from autograd_probe import events, report_data

LATEST = 3  # besides the first; ranks may save their reports in different iterations


class Digests:
    def __init__(self) -> None:
        self._kept: list[events.Digest] = []

    def add(self, digest: events.Digest) -> None:
        self._kept.append(digest)
        del self._kept[1:-LATEST]

    def entries(self) -> list[report_data.Digest]:
        entries = []
        for digest in self._kept:
            weights = digest.weights.items()
            norms = {parameter.name: norm for parameter, (norm, _) in weights if math.isfinite(norm)}
            checksums = {parameter.name: checksum for parameter, (_, checksum) in weights}
            entries.append(report_data.Digest(digest.iteration, norms, checksums))
        return entries
