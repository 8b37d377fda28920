"""Runs programs on one of two ranks, without the probe and with it, and saves how each run ended."""

import contextlib
import datetime
import gc
import json
import os
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

from autograd_probe import probe


def collectives_so_far():
    return dist.group.WORLD._get_sequence_number_for_group()


def outcome_of(program, context):
    torch.manual_seed(0)
    model, error, before = None, None, collectives_so_far()
    try:
        with context:
            model = program()
    except RuntimeError as raised:
        error = str(raised).partition("\n")[0]
    parameters = [] if model is None else model.parameters()
    weights = [p.to_local() if isinstance(p, DTensor) else p for p in parameters]
    outcome = {"error": error, "weights": [p.tolist() for p in weights], "collectives": collectives_so_far() - before}
    gc.collect()
    dist.barrier()
    return outcome


def run_all(*programs):
    rank = int(os.environ["RANK"])
    store = dist.FileStore("store", 2)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=2, timeout=datetime.timedelta(seconds=120))
    gc.freeze()  # or each collection would go through all of torch
    for program in programs:
        plain = outcome_of(program, contextlib.nullcontext())
        options = getattr(program, "options", {})
        probed = outcome_of(program, probe(save=f"{program.__name__}-{{rank}}.json", log=None, **options))
        Path(f"{program.__name__}-{rank}.outcome").write_text(json.dumps([plain, probed]))
    dist.destroy_process_group()
