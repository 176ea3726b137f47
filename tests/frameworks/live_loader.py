"""The loader under Lightning, accelerate and torch.distributed."""

import json
import socket
import sys

import accelerate
import lightning
import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

import ferrostep as fs
from ferrostep.torch.loader import Loader

from support import normal, python

pytestmark = pytest.mark.filterwarnings("ignore")
QUIET = {"accelerator": "cpu", "logger": False, "enable_progress_bar": False}
QUIET |= {"enable_model_summary": False, "num_sanity_val_steps": 0}


def examples(rows):
    extras = {"y": np.float32(range(rows)), "text": [str(row) for row in range(rows)]}
    return fs.ExampleSet.from_arrays(normal(rows, 3), route="a", extras=extras)


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer, self.seen = torch.nn.Linear(3, 1), []

    def training_step(self, batch, _):
        self.seen.append(batch["index"].tolist())
        y = torch.as_tensor(batch["y"])
        # Lightning finds the size of a dict of tensors by itself.
        size = None if isinstance(batch, dict) else len(batch)
        self.log("y", y.mean(), on_step=False, on_epoch=True, batch_size=size)
        return (self.layer(torch.as_tensor(batch["embedding"]))[:, 0] - y).square().mean()

    def validation_step(self, batch, _):
        self.log("held_out", batch["y"].mean(), sync_dist=True)

    def predict_step(self, batch, _):
        return batch["text"]

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)


def loader():
    return Loader(examples(30), batch_size=4)


def fit(make=loader, resume=None, validation=None, checkpoints=None, **options):
    model = Model()
    options = {"max_epochs": 3, "enable_checkpointing": bool(checkpoints), **QUIET, **options}
    trainer = lightning.Trainer(callbacks=checkpoints, **options)
    trainer.fit(model, make(), validation, ckpt_path=resume)
    return model.seen, trainer


def test_logging_validating_and_predicting():
    held_out = Loader(examples(10), batch_size=4, shuffle=False)
    seen, trainer = fit(validation=held_out)
    own = loader()
    assert seen == [batch["index"].tolist() for _ in range(3) for batch in own]
    assert trainer.callback_metrics["y"] == pytest.approx(14.5)
    assert trainer.callback_metrics["held_out"] == pytest.approx(4.5)
    assert trainer.predict(Model(), held_out)[-1] == ["8", "9"]


SAVING = {
    "each step": ({"every_n_train_steps": 1}, {}),
    "each epoch": ({}, {}),
    "each step to max_steps": ({"every_n_train_steps": 1}, {"max_epochs": None, "max_steps": 24}),
    "each epoch to max_steps": ({}, {"max_epochs": None, "max_steps": 24}),
    "each step, validating": ({"every_n_train_steps": 1}, {"validation": loader()}),
    "each validation": (
        {"save_on_train_epoch_end": False},
        {"validation": loader(), "val_check_interval": 4},
    ),
}


@pytest.mark.parametrize("make", [loader, lambda: examples(30).batches(batch_size=4)])
@pytest.mark.parametrize("saving", SAVING)
def test_every_checkpoint_resumes(make, saving, tmp_path):
    when, options = SAVING[saving]
    checkpoints = ModelCheckpoint(tmp_path, "{step}", save_top_k=-1, **when)
    unbroken, _ = fit(make, checkpoints=checkpoints, **options)
    assert len(unbroken) == 24 and len(list(tmp_path.iterdir())) >= 3
    for path in tmp_path.iterdir():
        step = int(path.stem.removeprefix("step="))
        seen, trainer = fit(make, path, **options)
        assert (step, seen, trainer.global_step) == (step, unbroken[step:], 24)


@pytest.mark.parametrize("step", [1, 5, 8, 9, 16])
def test_a_run_stopped_by_max_steps_resumes(step, tmp_path):
    fit(max_epochs=None, max_steps=step)[1].save_checkpoint(tmp_path / "a.ckpt")
    seen, _ = fit(resume=tmp_path / "a.ckpt", max_epochs=None, max_steps=24)
    assert seen == fit()[0][step:]


def test_shortened_epochs_resume_from_their_middle(tmp_path):
    checkpoints = ModelCheckpoint(tmp_path, "{step}", save_top_k=-1, every_n_train_steps=1)
    unbroken, _ = fit(checkpoints=checkpoints, limit_train_batches=5)
    for step in (1, 4, 6, 13):
        seen, _ = fit(resume=tmp_path / f"step={step}.ckpt", limit_train_batches=5)
        assert (step, seen) == (step, unbroken[step:])


@pytest.mark.parametrize("sampling", ["uniform", "weighted"])
def test_accelerates_skip_first_batches(sampling):
    data = fs.ExampleSet.from_arrays(normal(30, 3), weight=range(30))
    whole, resumed = (Loader(data, batch_size=4, sampling=sampling) for _ in range(2))
    rest = accelerate.skip_first_batches(resumed, 3)
    assert len(rest) == 5
    torch.testing.assert_close([*rest, *resumed], [*whole, *whole][3:])


def under_lightning(folder):
    checkpoints = ModelCheckpoint(folder, "{step}", save_top_k=-1, every_n_train_steps=1)
    options = {"strategy": "ddp", "devices": 2, "max_epochs": 2}

    def make():
        return Loader(examples(17), batch_size=4)

    early = make()
    seen, trainer = fit(lambda: early, checkpoints=checkpoints, **options)
    trainer.strategy.barrier()
    for step in (2, 3):
        assert fit(make, f"{folder}/step={step}.ckpt", **options)[0] == seen[step:]
    return seen


def under_accelerate(folder):
    accelerator = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=2)
    model = torch.nn.Linear(3, 1)
    model, optimizer, batches = accelerator.prepare(
        model, torch.optim.SGD(model.parameters(), 0.01), Loader(examples(17), batch_size=4)
    )
    accelerator.register_for_checkpointing(batches)
    seen, gathered, stepped = [], [], []
    for batch in batches:
        with accelerator.accumulate(model):
            accelerator.backward(model(batch["embedding"]).mean())
            optimizer.step()
        stepped.append(accelerator.sync_gradients)
        seen.append(batch["index"].tolist())
        gathered += accelerator.gather_for_metrics(batch["index"]).tolist()
        if len(seen) == 1:
            accelerator.save_state(folder)
    assert sorted(gathered) == list(range(17)) and stepped == [False, True, True]
    seen += [batch["index"].tolist() for batch in batches]
    accelerator.wait_for_everyone()
    accelerator.load_state(folder, map_location="cpu")
    assert [batch["index"].tolist() for _ in range(2) for batch in batches] == seen[1:]
    return seen


@pytest.mark.parametrize("run", [under_lightning, under_accelerate])
def test_two_ranks(run, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        local = ["--master-addr=127.0.0.1", f"--master-port={listener.getsockname()[1]}"]
    launch = ["--nproc-per-node=2", *local, __file__, run.__name__, tmp_path]
    python("from torch.distributed.run import main; main()", *launch, GLOO_SOCKET_IFNAME="lo")
    for rank in range(2):
        own = Loader(examples(17), batch_size=4, rank=rank, world_size=2)
        expected = [batch["index"].tolist() for _ in range(2) for batch in own]
        assert json.loads((tmp_path / f"{rank}.json").read_text()) == expected


if __name__ == "__main__":
    result = globals()[sys.argv[1]](sys.argv[2])
    with open(f"{sys.argv[2]}/{torch.distributed.get_rank()}.json", "w") as file:
        json.dump(result, file)
