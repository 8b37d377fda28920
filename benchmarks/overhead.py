"""CPU time of whole training steps under the probe, as a ratio to the plain step.

One thread, one process. The variants take turns, and each ratio is the median over the rounds of that variant's time
divided by the plain time of the same round. Entering and leaving the block are included.
"""

import argparse
import contextlib
import io
import math
import statistics
import sys
import time
import warnings

import real_models
import torch
import workloads
from without_values import without_values

from autograd_probe import probe

LOG = io.StringIO()
FEWEST_ROUNDS = 21
FEWEST_LONG_ROUNDS = 5  # of blocks with 200 steps or more
PRECISION = 0.01  # rounds go on until the median's bounds are this close
ANOMALY_ROUNDS = 5  # it is slow, and only there for comparison


def in_block(make_block):
    def run(step, steps):
        with make_block():
            return timed_steps(step, steps)

    return lambda step, steps: timed(lambda: run(step, steps))


def timed(function):
    start = time.process_time()
    function()
    return time.process_time() - start


def timed_steps(step, steps):
    return timed(lambda: [step() for _ in range(steps)])


def new_probe_each_step(step, steps):
    def probed_step():
        with probe(log=LOG):
            step()

    return timed_steps(probed_step, steps)


def after_steps_ran_out(step, steps):
    with probe(log=LOG, steps=2):
        timed_steps(step, 3)
        return timed_steps(step, steps)


def after_first_three(step, steps):
    """Values are read in each of the first three iterations, which would weigh too much in a short block."""
    with probe(log=LOG):
        timed_steps(step, 3)
        return timed_steps(step, steps)


def after_first(step, steps):
    """A compiled graph is read in the first iteration in which it runs."""
    with probe(log=LOG):
        step()
        return timed_steps(step, steps)


def with_cost_of_values(step, steps):
    """The plain time, plus all that the probe saves without its checks on values and its history."""
    plain = PLAIN(step, steps // 2)  # half comes before each probe, so that neither finds the caches warmer
    with without_values():
        without = WITH_NEW_LOG(step, steps)
    plain += PLAIN(step, steps - steps // 2)
    return plain + WITH_NEW_LOG(step, steps) - without


def with_extra_backwards(count):
    """What measure=True is allowed: the plain step, and one more backward for each term."""

    def run(step, steps):
        backward = torch.Tensor.backward

        def repeated(loss):
            for _ in range(count):
                backward(loss, retain_graph=True)
            backward(loss)

        torch.Tensor.backward = repeated
        try:
            return timed_steps(step, steps)
        finally:
            torch.Tensor.backward = backward

    return run


PLAIN = in_block(contextlib.nullcontext)
PROBE = in_block(lambda: probe(log=LOG))
WITH_NEW_LOG = in_block(lambda: probe(log=io.StringIO()))  # a log that has had the table does not get it again
ANOMALY = {
    "anomaly": in_block(lambda: torch.autograd.detect_anomaly(check_nan=False)),
    "anomaly+nan": in_block(torch.autograd.detect_anomaly),
}
MEASURE, DEEP = in_block(lambda: probe(log=LOG, measure=True)), in_block(lambda: probe(log=LOG, deep=True))
# name: the workload, steps in a block, the baseline, the probe, its limit, and other variants
ROWS = {
    "tiny operations": (workloads.tiny_operations, 40, PLAIN, after_first_three, 2.0, ANOMALY),
    "transformer": (workloads.transformer, 4, PLAIN, after_first_three, 1.05, ANOMALY),
    "ResNet-18": (workloads.resnet18, 4, PLAIN, after_first_three, 1.05, ANOMALY),
    "unrolled GRU": (workloads.unrolled_gru, 4, PLAIN, after_first_three, 2.0, ANOMALY),
    "compiled": (workloads.compiled, 10, PLAIN, after_first, 1.10, {}),
    "compiled by layer": (lambda: workloads.compiled(by_layer=True), 10, PLAIN, after_first, 1.10, {}),
    "compiled, half as wide": (lambda: workloads.compiled(width=128, length=32), 20, PLAIN, after_first, 1.10, {}),
    "a new probe for each step": (workloads.tiny_operations, 40, PLAIN, new_probe_each_step, 2.5, {}),
    "after steps=N": (workloads.tiny_operations, 40, PLAIN, after_steps_ran_out, 1.03, {}),
    "deep=True, transformer": (workloads.transformer, 4, PLAIN, DEEP, 1.5, {}),
    "measure=True, 3 terms": (lambda: workloads.transformer(terms=3), 2, with_extra_backwards(3), MEASURE, 1.2, {}),
    "checks on values, 200 steps": (workloads.tiny_operations, 200, PLAIN, with_cost_of_values, 1.03, {}),
}
AUTO = in_block(lambda: probe(log=LOG, steps="auto"))
for name, make, limit in [
    ("narrow Llama", real_models.narrow_llama, 2.0),
    ("LoRA", real_models.checkpointed_lora, 2.0),
    ("Mixtral", real_models.mixtral, 2.0),
    ("generate()", real_models.generate_then_train, 1.8),
    ("rollout", real_models.rollout_then_train, 2.2),
]:
    ROWS[name] = (make, 20, PLAIN, PROBE, limit, {"anomaly": ANOMALY["anomaly"]})
    ROWS[f"{name}, auto"] = (make, 300, PLAIN, AUTO, 1.10, {})


def median_and_bounds(values):
    """The bounds hold the true median with a probability of 95%, whatever the noise is like."""
    ordered = sorted(values)
    margin = max(int(len(ordered) / 2 - math.sqrt(len(ordered))), 0)
    return statistics.median(ordered), ordered[margin], ordered[-1 - margin]


def is_precise(values):
    middle, low, high = median_and_bounds(values)
    return high - low < PRECISION * middle


def show_progress(text):
    if sys.stderr.isatty():
        print(f"\r{text}\033[K", end="", file=sys.stderr, flush=True)


def ratios(step, steps, variants, seconds, label):
    """The plain step's time, and each variant's ratios to it."""
    for run in variants.values():  # to warm up
        run(step, min(steps, 40))
    plain, found = [], {name: [] for name in variants if name != "plain"}
    deadline = time.monotonic() + seconds
    fewest = FEWEST_ROUNDS if steps < 200 else FEWEST_LONG_ROUNDS
    while len(plain) < fewest or (not is_precise(found["probe"]) and time.monotonic() < deadline):
        turns = [name for name in variants if name not in ANOMALY or len(plain) < ANOMALY_ROUNDS]
        times = {name: variants[name](step, steps) for name in turns[:: -1 if len(plain) % 2 else 1]}
        plain.append(times.pop("plain"))
        for name, taken in times.items():
            found[name].append(taken / plain[-1])
        _, low, high = median_and_bounds(found["probe"])
        show_progress(f"{label}: round {len(plain)}, {low:.3f}–{high:.3f}")
    show_progress("")
    return statistics.median(plain) / steps, found


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", help="parts of the names of the rows to run")
    parser.add_argument("--seconds", type=float, default=180, help="the time after which a row stops")
    parser.add_argument("--no-anomaly", action="store_true", help="leave out detect_anomaly")
    options = parser.parse_args()
    warnings.filterwarnings("ignore", "Anomaly Detection")
    torch.set_num_threads(1)
    print(f"{'workload':27} {'plain':>9} {'probe':>7} {'95% bounds':>12} rounds  limit  anomaly  with check_nan")
    missed = False
    for name, (make, steps, baseline, probed, limit, others) in ROWS.items():
        if options.rows and not any(part in name for part in options.rows):
            continue
        torch.manual_seed(0)
        variants = {"plain": baseline, "probe": probed, **({} if options.no_anomaly else others)}
        seconds, found = ratios(make(), steps, variants, options.seconds, name)
        own = found.pop("probe")
        middle, low, high = median_and_bounds(own)
        line = f"{name:27} {seconds * 1e3:6.1f} ms {middle:6.3f}× {low:6.3f}–{high:.3f} {len(own):6} {limit:5.2f}×"
        for each, width in zip(found.values(), (8, 15), strict=False):
            line += f"{statistics.median(each):{width}.2f}×"
        print(line + ("  over the limit" if middle > limit else ""), flush=True)
        missed |= middle > limit
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
