"""This package is the `autograd-probe` command. Its parts are imported late, since `switch.py` has to start quickly."""

import sys


def main() -> int:
    from autograd_probe.cli import arguments, run, show, switch

    switch.turn_off()  # the command's own flags decide about this process
    options = arguments.parse(sys.argv[1:])
    if options.command == "run":
        return run.run(options)
    if options.command == "fix":
        from autograd_probe.cli.fix.command import fix

        return fix(options)
    if options.command == "diff":
        from autograd_probe.cli.diff.command import diff

        return diff(options)
    return show.show(options)
