"""How the probe's memory and time grow with the length of the run and the size of the graph.

Each memory figure comes from a fresh process. It needs Linux, for /proc.
"""

import contextlib
import gc
import multiprocessing
import os
import sys
import time

import torch
import workloads

from autograd_probe import probe

ROUNDS = 5
MOST_GROWTH = 12  # for ten times the size


def kilobytes(field):
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) for line in status if line.startswith(field))


def long_run():
    step, sizes = workloads.many_terms(3), []
    with probe(log=None):
        for count in (2_000, 18_000):
            for _ in range(count):
                step()
            gc.collect()
            sizes.append(kilobytes("VmRSS") / 1024)
    return sizes


def peak(probed, checkpointed):
    """Of one step, above what the process held before it. The batch is large so that tensors dominate."""
    step = workloads.transformer(checkpointed, batch=64)
    with probe(log=None) if probed else contextlib.nullcontext():
        step()
        gc.collect()
        with open("/proc/self/clear_refs", "w") as counters:
            counters.write("5")
        before = kilobytes("VmRSS")
        step()
        return (kilobytes("VmHWM") - before) / 1024


def first_iteration(name):
    """How much longer it takes than the later ones, in a process whose probe has not read any source yet."""
    import real_models

    step, times = getattr(real_models, name)(), []
    step()
    with probe(log=None):
        for _ in range(6):
            start = time.process_time()
            step()
            times.append(time.process_time() - start)
    return times[0] - min(times[1:])


def in_fresh_process(function, *args):
    with multiprocessing.get_context("spawn").Pool(1, torch.set_num_threads, [1]) as pool:
        return pool.apply(function, args)


def seconds(make, size, probed):
    """For a block of two steps and its report: all of the time, and that outside full garbage collections."""
    step, marks = make(size), []
    step()
    gc.collect()
    gc.callbacks.append(lambda _, details: marks.append(time.process_time()) if details["generation"] == 2 else None)
    start = time.process_time()
    with probe(log=None) if probed else contextlib.nullcontext() as p:
        for _ in range(2):
            step()
    assert not probed or p.report.losses
    taken = time.process_time() - start
    gc.callbacks.pop()
    return taken, taken - (sum(marks[1::2]) - sum(marks[::2]))


def growth(name, make, size):
    """A full collection scans all of torch's objects too, and only the larger size is large enough to start one."""
    variants = [(each, probed) for each in (size, 10 * size) for probed in (False, True)]
    rounds = [[seconds(make, *variant) for variant in variants] for _ in range(ROUNDS)]
    plain_small, small, plain_large, large = torch.tensor(rounds).median(dim=0).values
    added_small, added_large = small - plain_small, large - plain_large
    in_all, outside_collections = (added_large / added_small).tolist()
    print(
        f"{size:,} {name} add {added_small[0]:.2f} s and {10 * size:,} add {added_large[0]:.2f} s: {in_all:.1f}×, or "
        f"{outside_collections:.1f}× without full collections (limit {MOST_GROWTH}); "
        f"the plain steps grow {plain_large[0] / plain_small[0]:.1f}×",
        flush=True,
    )
    return outside_collections


def main():
    torch.set_num_threads(1)
    os.environ["MALLOC_MMAP_THRESHOLD_"] = "65536"  # so that freed tensors go back to the system at once
    early, late = in_fresh_process(long_run)
    print(f"memory after 2,000 steps {early:.1f} MB, after 20,000 {late:.1f} MB: {late - early:+.1f} MB (limit 5)")
    missed = late - early > 5
    for checkpointed in (False, True):
        plain, probed = (in_fresh_process(peak, probed, checkpointed) for probed in (False, True))
        name = "checkpointed transformer" if checkpointed else "transformer"
        print(f"peak of a {name} step {plain:.1f} MB, probed {probed:.1f} MB: {probed / plain - 1:+.1%} (limit 2%)")
        missed |= probed > 1.02 * plain
    for name in ("narrow_llama", "checkpointed_lora", "mixtral", "generate_then_train", "wav2vec2"):
        extra = in_fresh_process(first_iteration, name)
        print(f"the first iteration of {name} takes {extra:.2f} s more than later ones (limit 1)")
        missed |= extra > 1
    missed |= growth("nodes", workloads.deep_graph, 10_000) > MOST_GROWTH
    missed |= growth("parameters", workloads.many_parameters, 1_000) > MOST_GROWTH
    missed |= growth("terms", workloads.many_terms, 100) > MOST_GROWTH
    missed |= growth("models in a dict", workloads.many_models, 50) > MOST_GROWTH
    missed |= growth("models built in a loop", workloads.models_built_in_a_loop, 50) > MOST_GROWTH
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
