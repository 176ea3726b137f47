"""Whole training iterations with each moment format: their time, peak memory and final loss."""

import csv
import itertools
import multiprocessing
import statistics
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers

import ferrostep.torch

from .harness import Bench, measure

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
PEER, FORMATS = "torch fused", ("full", "bf16", "8bit")
# A run from scratch is chaotic, so it needs more seeds to show a difference.
SEEDS = {"language model": 6, "fine-tuning": 2}


@dataclass
class Task:
    model: torch.nn.Module
    #: Makes the next batch, and gives its loss.
    loss: Callable[[], torch.Tensor]
    learning_rate: float
    steps: int


def _questions(path: str) -> tuple[tuple[str, ...], tuple[str, ...]]:
    with open(path, newline="", encoding="utf-8") as file:
        texts, names = zip(
            *((row["text"], row["category"]) for row in csv.DictReader(file)), strict=True
        )
    return texts, names


def mlp(_: str | None) -> Task:
    """25M parameters, batch 16."""
    widths = [1024, 3072, 3072, 3072, 1024]
    layers = ([torch.nn.Linear(*pair), torch.nn.ReLU()] for pair in itertools.pairwise(widths))
    model = torch.nn.Sequential(*itertools.chain(*layers))[:-1]
    x = torch.randn(64, 16, 1024)
    batches = itertools.cycle(x)
    return Task(model, lambda: (model(batch := next(batches)) - batch).square().mean(), 1e-4, 0)


def language_model(path: str) -> Task:
    """A two-layer GPT-2 over the bytes of the questions, from scratch."""
    text = torch.tensor(list("\n".join(_questions(path)[0]).encode()))
    sizes = {"n_positions": 32, "n_embd": 64, "n_layer": 2, "n_head": 4}
    still = {
        "resid_pdrop": 0,
        "embd_pdrop": 0,
        "attn_pdrop": 0,
        "bos_token_id": 0,
        "eos_token_id": 0,
    }
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=256, **sizes, **still))

    def loss() -> torch.Tensor:
        ids = text[torch.randint(len(text) - 33, (16, 1)) + torch.arange(33)]
        logits = model(ids[:, :-1], use_cache=False).logits
        return torch.nn.functional.cross_entropy(logits.flatten(0, 1), ids[:, 1:].flatten())

    return Task(model, loss, 3e-3, 3000)


def finetune(path: str) -> Task:
    """all-MiniLM-L6-v2 for one epoch on the questions' categories, batch 32."""
    texts, names = _questions(path)
    classes = sorted(set(names))
    labels = torch.tensor(list(map(classes.index, names)))
    tokenizer = transformers.AutoTokenizer.from_pretrained(MINILM)
    kind = transformers.AutoModelForSequenceClassification
    model = kind.from_pretrained(MINILM, num_labels=len(classes)).train()
    order = torch.randperm(len(texts)).split(32)
    batches = itertools.cycle(order)

    def loss() -> torch.Tensor:
        rows = next(batches)
        options = {"padding": True, "truncation": True, "max_length": 32, "return_tensors": "pt"}
        return model(**tokenizer([texts[row] for row in rows], **options), labels=labels[rows]).loss

    return Task(model, loss, 2e-4, len(order))


TASKS = {"MLP": mlp, "language model": language_model, "fine-tuning": finetune}


def _iterations(name: str, path: str | None, moments: str, seed: int = 0) -> Iterator[float]:
    """Clipped to norm 1 and scheduled, as such runs usually are. The MLP has neither."""
    transformers.logging.set_verbosity_error()
    torch.manual_seed(seed)
    task = TASKS[name](path)
    params, limit = list(task.model.parameters()), 1.0 if task.steps else None
    optimizer: Any = (
        torch.optim.AdamW(params, task.learning_rate, fused=True)
        if moments == PEER
        else ferrostep.torch.AdamW(params, task.learning_rate, moments=moments, max_grad_norm=limit)
    )
    schedule = transformers.get_linear_schedule_with_warmup(optimizer, 20, task.steps or 10**6)
    for _ in range(task.steps or 10**6):
        optimizer.zero_grad()
        loss = task.loss()
        loss.backward()
        if limit and moments == PEER:
            torch.nn.utils.clip_grad_norm_(params, limit, foreach=True)
        optimizer.step()
        schedule.step()
        yield loss.item()


def _peak_megabytes(name: str, path: str | None, moments: str) -> float:
    list(itertools.islice(_iterations(name, path, moments), 5))
    status = Path("/proc/self/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) * 1024 / 1e6


def run(bench: Bench) -> None:
    names = list(TASKS) if bench.csv else ["MLP"]
    bench.heading("Whole iterations")
    for name in (name for name in names if bench.wants(f"{name}, time")):
        runs = {each: _iterations(name, bench.csv, each).__next__ for each in (*FORMATS, PEER)}
        times = measure(runs, seconds=0.3)
        for each in FORMATS:
            bench.report(f"{name}, {each} moments", {"ferrostep": times[each], PEER: times[PEER]})

    print(
        f"\n| Peak memory of the process | {' | '.join((PEER, *FORMATS))} |\n|---|---|---|---|---|"
    )
    for name in (name for name in names if bench.wants(f"{name}, memory")):
        with ProcessPoolExecutor(
            1, multiprocessing.get_context("spawn"), max_tasks_per_child=1
        ) as pool:
            peaks = [
                pool.submit(_peak_megabytes, name, bench.csv, each).result()
                for each in (PEER, *FORMATS)
            ]
        print(f"| {name} | {' | '.join(f'{peak:,.0f} MB' for peak in peaks)} |", flush=True)

    print(f"\n| Mean loss over the last sixth | {' | '.join(FORMATS)} |\n|---|---|---|---|")
    for name, seed in [(task, seed) for task in names[1:] for seed in range(SEEDS[task])]:
        if bench.wants(f"{name}, loss, seed {seed}"):
            losses = (list(_iterations(name, bench.csv, each, seed)) for each in FORMATS)
            means = (f"{statistics.mean(run[-len(run) // 6 :]):.4f}" for run in losses)
            print(f"| {name}, seed {seed} | {' | '.join(means)} |", flush=True)
