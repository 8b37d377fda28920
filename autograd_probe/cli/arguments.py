"""Parses the command line, and refuses a mistake in it with one line."""

import argparse
import re
import sys
from typing import NoReturn

import autograd_probe
from autograd_probe.render.strings import clean
from autograd_probe.report_data import ENDINGS

PROGRAM = "autograd-probe"
REFUSED = 2  # the exit status for bad input, as in argparse and python itself

# torchrun reads these flags too, and stops at any that abbreviates two of its own: that rules out `--log`.
_TAKING_A_VALUE = frozenset("-o --output --log-file --expect --ignore --steps --loss --depth --pick --timeout".split())
TIMEOUT = 300  # seconds


def refuse(cause: object) -> NoReturn:
    print(f"{PROGRAM}: {clean(str(cause))}", file=sys.stderr)
    sys.exit(REFUSED)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        refuse(f"{message}; see {self.prog} --help")


def parse(words: list[str]) -> argparse.Namespace:
    parser = _Parser(prog=PROGRAM, description=autograd_probe.__doc__, allow_abbrev=False)
    parser.add_argument("--version", action="version", version=f"{PROGRAM} {autograd_probe.__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="{run,fix,show,diff}")

    def add_command(name: str, summary: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)

    runner = add_command("run", "Run a script or module under the probe, as python would.")
    fixer = add_command("fix", "Try each repair that the probe offers for a script, and show those that hold.")
    viewer = add_command("show", "Print or convert saved reports. Several ranks' reports are compared.")
    _describe_diff(add_command("diff", "Say what differs between two saved runs."))
    _describe_run(runner)
    _describe_fix(fixer)
    _describe_show(viewer)
    if words[:1] == ["show"]:
        return viewer.parse_intermixed_args(words[1:], argparse.Namespace(command="show"))
    if words[:1] not in (["run"], ["fix"]):
        return parser.parse_args(words)  # a diff; or it prints the help, the version or a refusal
    own, is_module, target = _split(words[1:])
    command = runner if words[0] == "run" else fixer
    options = command.parse_args(own, argparse.Namespace(command=words[0], is_module=is_module, target=target))
    if not target:
        command.error("-m needs a module's name" if is_module else "name a script, or a module with -m")
    if command is fixer and options.pick and not options.write:
        command.error("--pick chooses the patch for --write")
    return options


class _SwitchParser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ValueError(f"{message}. It takes 1, or the flags of `{PROGRAM} run`")


def parse_switch(words: list[str]) -> argparse.Namespace:
    parser = _SwitchParser(allow_abbrev=False, add_help=False)
    _describe_run(parser)
    return parser.parse_args(words)


def expectations(options: argparse.Namespace) -> dict[str, list[str]]:
    expect: dict[str, list[str]] = {}
    for loss, names in options.expect:
        expect.setdefault(loss, []).extend(names)
    return expect


def _split(words: list[str]) -> tuple[list[str], bool, list[str]]:
    """Return the runner's words, whether the target is a module, and the target's words, which argparse can't have."""
    at = 0
    while at < len(words) and words[at].startswith("-"):
        word, rest = words[at], words[at + 1 :]
        if word == "--":
            return words[:at], False, rest
        if word == "-m":
            return words[:at], True, rest
        if word.startswith("-m"):
            return words[:at], True, [word[2:], *rest]
        at += 2 if word in _TAKING_A_VALUE else 1
    return words[:at], False, words[at:]


def _describe_watching(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [options] (SCRIPT | -m MODULE) [ARGUMENT ...]"
    parser.epilog = "Everything after the script or module is passed to it."
    add = parser.add_argument
    add(
        "--expect",
        action="append",
        default=[],
        type=_expectation,
        metavar="LOSS=NAME[,NAME]",
        help="the modules, parameters or optimizers that a loss is meant to train; repeatable",
    )
    add("--ignore", action="append", default=[], metavar="CODE[:PATTERN]", help="silence a finding; repeatable")
    add("--measure", action="store_true", help="measure each loss's gradient norms, and the cosines between losses")
    add("--deep", action="store_true", help="catch writes that no torch call makes, and the first NaN in the forward")


def _describe_run(parser: argparse.ArgumentParser) -> None:
    _add_output(parser, "save the report; {rank} and {pid} are filled in")
    _add_view(parser)
    _describe_watching(parser)
    add = parser.add_argument
    add("--steps", type=_steps, metavar="N|START:STOP|auto", help="record only some iterations")
    add("--strict", action="store_true", help="exit with status 1 if the program succeeds but there is a warning")
    log = parser.add_mutually_exclusive_group()
    log.add_argument("--log-file", metavar="FILE", help="append the probe's log to FILE, not to standard error")
    log.add_argument("-q", "--quiet", action="store_true", help="log nothing; errors are still explained")


def _describe_fix(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("-o", "--output", metavar="DIR", help="save the patches as DIR/1.patch, DIR/2.patch and so on, for git apply")
    add("--write", action="store_true", help="change the source, if one patch is safe or --pick chooses one")
    add("--pick", type=_positive, metavar="N", help="the patch to write")
    add("--steps", type=_positive, metavar="N", help="end the first run after N iterations")
    add(
        "--timeout",
        type=_positive,
        default=TIMEOUT,
        metavar="SECONDS",
        help=f"end a run that goes this long without a backward or a step; {TIMEOUT} by default",
    )
    _describe_watching(parser)


def _describe_show(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("files", nargs="+", metavar="FILE", help="a report that was saved as .json")
    _add_output(parser, "convert instead of printing; with {rank}, one file for each report")
    _add_view(parser)
    add("--strict", action="store_true", help="exit with status 1 if a report holds an error or a warning")


def _describe_diff(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "The exit status is 0 if nothing differs, 1 if something does, and 2 if a file can't be read."
    parser.add_argument("before", metavar="BEFORE", help="the earlier run's report, saved as .json")
    parser.add_argument("after", metavar="AFTER", help="the later run's")


def _add_view(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--loss", metavar="NAME", help="show one loss, term or family alone")
    parser.add_argument("--depth", type=int, metavar="N", help="unfold modules down to this level")


def _add_output(parser: argparse.ArgumentParser, purpose: str) -> None:
    described = f"{purpose}. The ending chooses the format: {' '.join(ENDINGS)}; repeatable"
    parser.add_argument("-o", "--output", action="append", default=[], metavar="FILE", help=described)


def _expectation(text: str) -> tuple[str, list[str]]:
    loss, _, targets = text.rpartition("=")
    names = [name.strip() for name in targets.split(",")]
    if not loss.strip() or not all(names):
        raise argparse.ArgumentTypeError(f"{text!r} should look like adv_loss=generator or loss=encoder,head")
    return loss.strip(), names


def _positive(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} should be a whole number above 0")
    return int(text)


def _steps(text: str) -> range | str:
    if text == "auto":
        return text
    found = re.fullmatch(r"(?:(\d+):)?(\d+)", text)
    if not found or (found[1] and int(found[1]) >= int(found[2])):
        raise argparse.ArgumentTypeError(f"{text!r} should be a count (20), a rising range (100:120) or auto")
    return range(int(found[1] or 0), int(found[2]))
