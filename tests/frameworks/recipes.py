"""Runs the recipes of docs/frameworks.md, and holds each to the same three checks."""

import re
import types

import torch

import ferrostep.torch

from support import ROOT

OURS, TORCHS = ferrostep.torch.AdamW, torch.optim.AdamW


def recipe(title, kind, **names):
    """Runs the code under a heading with `kind` as its AdamW, and gives the names it leaves."""
    page = (ROOT / "docs" / "frameworks.md").read_text()
    code = re.search(rf"^## {re.escape(title)}\n.*?^```py\n(.*?)^```", page, re.S | re.M)[1]
    names |= {"AdamW": kind, "torch": torch}
    exec(code, names)
    return types.SimpleNamespace(**names)


def check(run, folder, atol=1e-6):
    """`run(is_ours, save=None, resume=None)` gives the final weights, and saves halfway."""
    stock, ours = run(False, save=folder / "stock"), run(True, save=folder / "ours")
    torch.testing.assert_close(ours, stock, rtol=1e-5, atol=atol)
    torch.testing.assert_close(run(True, resume=folder / "ours"), ours, rtol=0, atol=0)
    torch.testing.assert_close(run(True, resume=folder / "stock"), stock, rtol=1e-5, atol=atol)


def network():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(70, 90), torch.nn.Tanh(), torch.nn.Linear(90, 2))


def batch(step, rank=0):
    return torch.randn(4, 70, generator=torch.Generator().manual_seed(2 * step + rank))


def loop(step, save, load, save_at=None, resume_from=None):
    """Eight steps, with a checkpoint after the fourth."""
    if resume_from:
        load(resume_from)
    for number in range(4 if resume_from else 0, 8):
        step(number)
        if save_at and number == 3:
            save(save_at)
