"""The `autograd-probe` command."""

import sys

from autograd_probe.cli import arguments, run, show


def main() -> int:
    options = arguments.parse(sys.argv[1:])
    return run.run(options) if options.command == "run" else show.show(options)
