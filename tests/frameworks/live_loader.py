"""The loader under Lightning and accelerate, in one process and on two ranks."""

import itertools
import socket
from pathlib import Path

import accelerate
import lightning
import pytest
import pytorch_lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.utilities import CombinedLoader
from loader_programs import QUIET, Model, fit, train_and_predict
from loader_support import examples, rows_of
from torch.utils.data import DataLoader

import ferrostep as fs
from ferrostep.torch.loader import Loader

from support import normal, python

pytestmark = pytest.mark.filterwarnings("ignore")


def loader(rows=30, seed=0):
    return Loader(examples(rows), batch_size=4, seed=seed)


def unseeded():
    return loader(seed=None)


def batches():
    return examples(30).batches(batch_size=4)


def test_logging_validating_and_predicting():
    held_out = Loader(examples(10), batch_size=4, shuffle=False)
    seen, trainer = fit(loader, validation=held_out)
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


def check_every_checkpoint(folder, make, saving, steps=24, **options):
    when, limits = SAVING[saving]
    options = {**limits, **options}
    checkpoints = ModelCheckpoint(folder, "{step}", save_top_k=-1, **when)
    unbroken, _ = fit(make, checkpoints=checkpoints, **options)
    assert len(unbroken) == steps and len(list(folder.iterdir())) >= 3
    for path in folder.iterdir():
        step = int(path.stem.removeprefix("step="))
        seen, trainer = fit(make, path, **options)
        assert (step, seen, trainer.global_step) == (step, unbroken[step:], steps)


@pytest.mark.parametrize("make", [loader, unseeded, batches])
@pytest.mark.parametrize("saving", SAVING)
def test_every_checkpoint_resumes(make, saving, tmp_path):
    check_every_checkpoint(tmp_path, make, saving)


@pytest.mark.parametrize("make", [unseeded, batches])
@pytest.mark.parametrize("saving", SAVING)
def test_resuming_when_the_steps_were_estimated_first(make, saving, tmp_path):
    check_every_checkpoint(tmp_path, make, saving, estimates=True)


@pytest.mark.parametrize("mode", ["max_size_cycle", "max_size", "min_size"])
@pytest.mark.parametrize("saving", ["each step", "each epoch", "each validation"])
@pytest.mark.parametrize("short", [10, 16])
def test_resuming_two_loaders_of_unequal_length(mode, saving, short, tmp_path):
    rows = {"long": 45, "short": 30} if mode == "min_size" else {"long": 30, "short": short}

    def make():
        return CombinedLoader({name: loader(count, None) for name, count in rows.items()}, mode)

    check_every_checkpoint(tmp_path, make, saving, estimates=short == 16)


@pytest.mark.parametrize("make", [unseeded, batches])
@pytest.mark.parametrize("saving", ["each step", "each epoch", "each validation"])
def test_resuming_a_loader_that_also_validates(make, saving, tmp_path):
    options = {"validation": "same", "val_check_interval": 3, "num_sanity_val_steps": 2}
    check_every_checkpoint(tmp_path, make, saving, **options)


@pytest.mark.parametrize("saving", ["each step", "each epoch"])
def test_resuming_shortened_epochs(saving, tmp_path):
    check_every_checkpoint(tmp_path, unseeded, saving, steps=15, limit_train_batches=5)


@pytest.mark.parametrize("saving", ["each step", "each epoch", "each step to max_steps"])
@pytest.mark.parametrize("estimates", [False, True])
def test_resuming_with_a_new_loader_for_each_epoch(saving, estimates, tmp_path, monkeypatch):
    monkeypatch.setattr(Model, "train_dataloader", lambda _: loader(), raising=False)
    options = {"reload_dataloaders_every_n_epochs": 1, "estimates": estimates}
    check_every_checkpoint(tmp_path, lambda: None, saving, **options)


def test_a_resumed_run_resumes_again(tmp_path):
    options = {"max_epochs": None, "max_steps": 24}
    unbroken, _ = fit(loader, checkpoints=ModelCheckpoint(tmp_path, "{step}", save_top_k=-1))
    again = ModelCheckpoint(tmp_path / "again", "{step}", save_top_k=-1, every_n_train_steps=1)
    fit(loader, tmp_path / "step=8.ckpt", checkpoints=again, **options)
    for step in range(9, 24):
        seen, _ = fit(loader, tmp_path / f"again/step={step}.ckpt", **options)
        assert (step, seen) == (step, unbroken[step:])


@pytest.mark.parametrize("step", [1, 5, 8, 9, 16])
def test_a_run_stopped_by_max_steps_resumes(step, tmp_path):
    fit(loader, max_epochs=None, max_steps=step)[1].save_checkpoint(tmp_path / "a.ckpt")
    seen, _ = fit(loader, tmp_path / "a.ckpt", max_epochs=None, max_steps=24)
    assert seen == fit(loader)[0][step:]


def test_the_package_pytorch_lightning_is_known_too(tmp_path):
    hooks = {name: vars(Model)[name] for name in ("training_step", "configure_optimizers")}

    def run(resume=None):
        model = type("Model", (pytorch_lightning.LightningModule,), hooks)()
        model.layer, model.seen, model.estimates = torch.nn.Linear(3, 1), [], True
        saving = pytorch_lightning.callbacks.ModelCheckpoint(tmp_path, "a", every_n_train_steps=14)
        trainer = pytorch_lightning.Trainer(max_epochs=3, callbacks=saving, **QUIET)
        trainer.fit(model, unseeded(), ckpt_path=resume)
        return model.seen

    assert run()[14:] == run(tmp_path / "a.ckpt")


@pytest.mark.parametrize("in_hooks", [False, True])
@pytest.mark.parametrize("size", [1, 4])
def test_overfitting_and_predicting_as_with_a_data_loader(in_hooks, size):
    options = {"batch_size": size, "drop_last": True, "in_hooks": in_hooks, "overfit_batches": 1}
    ours, theirs = (train_and_predict(kind, 9, **options) for kind in (Loader, DataLoader))
    assert ours == theirs and ours["seen"] == [list(range(size))] * 3
    assert any("shuffling enabled" in warning for warning in ours["warnings"])


def test_a_rebuilt_loader_keeps_its_keys_and_stops_weighting():
    data = fs.ExampleSet.from_arrays(normal(9, 3), weight=range(9), extras={"y": normal(9)})
    keys = ["embedding", "y", "index", "weight"]
    _, trainer = fit(lambda: Loader(data, sampling="weighted", keys=keys), overfit_batches=1)
    (batch,) = trainer.train_dataloader
    assert list(batch) == keys and batch["weight"].tolist() == list(range(9))


def test_a_loader_reaches_a_spawned_rank():
    torch.multiprocessing.spawn(iterate_on_rank, (unseeded(),))


def iterate_on_rank(_, batches):
    assert sorted(itertools.chain(*rows_of(batches))) == list(range(30))


def test_fabric_saves_the_position(tmp_path):
    fabric = lightning.Fabric(accelerator="cpu")
    first, resumed = (fabric.setup_dataloaders(unseeded()) for _ in range(2))
    list(first)
    epoch = iter(first)
    next(epoch)
    fabric.save(tmp_path / "a.ckpt", {"loader": first})
    fabric.load(tmp_path / "a.ckpt", {"loader": resumed})
    assert rows_of(itertools.chain(resumed, resumed)) == rows_of(itertools.chain(epoch, first))


@pytest.mark.parametrize("sampling", ["uniform", "weighted"])
def test_accelerates_skip_first_batches(sampling):
    data = fs.ExampleSet.from_arrays(normal(30, 3), weight=range(30))
    whole, resumed = (Loader(data, batch_size=4, seed=0, sampling=sampling) for _ in range(2))
    rest = accelerate.skip_first_batches(resumed, 3)
    assert len(rest) == 5
    torch.testing.assert_close([*rest, *resumed], [*whole, *whole][3:])


@pytest.mark.parametrize("script", ["plain_ranks", "accelerate_ranks", "lightning_ranks"])
def test_two_ranks(script, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        local = ["--master-addr=127.0.0.1", f"--master-port={listener.getsockname()[1]}"]
    launch = ["--nproc-per-node=2", *local, Path(__file__).with_name(f"loader_{script}.py")]
    main = "from torch.distributed.run import main; main()"
    printed = python(main, *launch, tmp_path, GLOO_SOCKET_IFNAME="lo")
    assert printed.count("checked") == 2
