"""Lightning programs that take either loader."""

import itertools
import warnings

import lightning
import torch
from loader_support import examples

QUIET = {"accelerator": "cpu", "logger": False, "enable_progress_bar": False}
QUIET |= {"enable_model_summary": False, "num_sanity_val_steps": 0}


class Model(lightning.LightningModule):
    def __init__(self, estimates=False):
        super().__init__()
        self.layer, self.estimates = torch.nn.Linear(3, 1), estimates
        self.seen, self.validated = [], []

    def training_step(self, batch, _):
        if isinstance(batch, dict) and "long" in batch:
            self.seen.append([part and part["index"].tolist() for part in batch.values()])
            batch = batch["long"]
        else:
            self.seen.append(batch["index"].tolist())
        y = torch.as_tensor(batch["y"])
        # Lightning finds the size of a dict of tensors by itself.
        size = None if isinstance(batch, dict) else len(batch)
        self.log("y", y.mean(), on_step=False, on_epoch=True, batch_size=size)
        return (self.layer(torch.as_tensor(batch["embedding"]))[:, 0] - y).square().mean()

    def validation_step(self, batch, _):
        self.validated.append(batch["index"].tolist())
        size = None if isinstance(batch, dict) else len(batch)
        self.log("held_out", batch["y"].mean(), sync_dist=True, batch_size=size)

    def predict_step(self, batch, _):
        return batch["text"]

    def configure_optimizers(self):
        if self.estimates:
            self.steps = self.trainer.estimated_stepping_batches
        return torch.optim.SGD(self.parameters(), 0.01)

    def configure_model(self):
        """Tensor parallelism needs this hook to exist."""


def new_trainer(checkpoints=None, **options):
    options = {"max_epochs": 3, "enable_checkpointing": bool(checkpoints), **QUIET, **options}
    return lightning.Trainer(callbacks=checkpoints, **options)


def fit(make, resume=None, validation=None, estimates=False, **options):
    """The rows of each training batch, and the trainer."""
    model, trainer, loader = Model(estimates), new_trainer(**options), make()
    trainer.fit(model, loader, loader if validation == "same" else validation, ckpt_path=resume)
    return model.seen, trainer


def train_and_predict(kind, rows, batch_size=4, drop_last=False, in_hooks=False, **options):
    """What a program sees that trains and predicts on shuffled loaders of this class."""

    def make(shuffle=True):
        return kind(examples(rows), batch_size=batch_size, shuffle=shuffle, drop_last=drop_last)

    model, trainer = Model(estimates=True), new_trainer(**options)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        if in_hooks:
            model.train_dataloader = model.predict_dataloader = make
            model.val_dataloader = lambda: make(False)
            trainer.fit(model)
            shuffled = trainer.predict(model)
        else:
            trainer.fit(model, make(), make(False))
            shuffled = trainer.predict(model, make())
        in_order = trainer.predict(model, make(False))
    return {
        "seen": model.seen,
        "steps": model.steps,
        "validated": model.validated,
        "predicted": in_order,
        "shuffled count": len(list(itertools.chain(*shuffled))),
        "warnings": {str(each.message) for each in caught if "shuffl" in str(each.message)},
    }
