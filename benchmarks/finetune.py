"""Fine-tunes all-MiniLM-L6-v2 on a CSV: the step's time there, and the loss with 8-bit moments."""

import csv
import itertools
import statistics
import time
from collections.abc import Iterator
from typing import Any

import torch
import transformers

import ferrostep.torch

from .harness import Bench

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
BATCH_SIZE, LEARNING_RATE, SEEDS = 32, 2e-4, (0, 1)


class Task:
    def __init__(self, path: str, seed: int) -> None:
        with open(path, newline="", encoding="utf-8") as file:
            self.texts, names = zip(
                *((row["text"], row["category"]) for row in csv.DictReader(file)), strict=True
            )
        classes = sorted(set(names))
        self.labels = torch.tensor(list(map(classes.index, names)))
        torch.manual_seed(seed)
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
        self.model = transformers.AutoModelForSequenceClassification.from_pretrained(
            MODEL, num_labels=len(classes)
        ).train()
        self.order = torch.randperm(len(self.texts)).split(BATCH_SIZE)

    def backward_passes(self) -> Iterator[float]:
        for rows in self.order:
            inputs = self.tokenizer(
                [self.texts[row] for row in rows],
                padding=True,
                truncation=True,
                max_length=32,
                return_tensors="pt",
            )
            self.model.zero_grad()
            loss = self.model(**inputs, labels=self.labels[rows]).loss
            loss.backward()
            yield loss.item()


def _step_times(path: str) -> dict[str, float]:
    """The optimizers take turns in one loop, so each meets cold caches and torch's busy workers."""
    task = Task(path, 0)
    optimizers: dict[str, Any] = {
        "ferrostep": ferrostep.torch.AdamW(task.model.parameters(), 1e-5),
        "torch fused": torch.optim.AdamW(task.model.parameters(), 1e-5, fused=True),
    }
    times: dict[str, list[float]] = {name: [] for name in optimizers}
    for name, _ in zip(
        itertools.islice(itertools.cycle(optimizers), 80), task.backward_passes(), strict=False
    ):
        started = time.perf_counter()
        optimizers[name].step()
        times[name].append(time.perf_counter() - started)
    return {name: statistics.median(values[2:]) for name, values in times.items()}


def _final_loss(path: str, seed: int, moments: str | None) -> float:
    """The mean over the last 50 batches of one epoch."""
    task = Task(path, seed)
    optimizer = ferrostep.torch.AdamW(
        task.model.parameters(), LEARNING_RATE, moments=moments, max_grad_norm=1.0
    )
    schedule = transformers.get_linear_schedule_with_warmup(optimizer, 20, len(task.order))
    losses = []
    for loss in task.backward_passes():
        optimizer.step()
        schedule.step()
        losses.append(loss)
    return statistics.mean(losses[-50:])


def run(bench: Bench) -> None:
    if bench.csv is None:
        raise SystemExit("the finetune suite needs --csv")
    if bench.wants("step inside the fine-tuning loop"):
        bench.heading("Fine-tuning")
        bench.report("step inside the fine-tuning loop", _step_times(bench.csv))
    if bench.wants("final loss"):
        print("\n| Seed | Final loss, f32 moments | 8-bit |\n|---|---|---|")
        for seed in SEEDS:
            full, compact = (_final_loss(bench.csv, seed, moments) for moments in (None, "8bit"))
            print(f"| {seed} | {full:.4f} | {compact:.4f} |", flush=True)
