"""The recipes of docs/frameworks.md that run in one process, each in its real framework."""

import contextlib
import types

import accelerate
import lightning
import peft
import pytest
import stable_baselines3
import torch
import transformers
from lightning.pytorch.callbacks import BackboneFinetuning, ModelCheckpoint
from recipes import OURS, TORCHS, batch, check, loop, network, recipe
from torchao.optim import cpu_offload

import ferrostep.torch

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
ROWS = [{"input_ids": [row % 9, 3, row % 5], "labels": row % 2} for row in range(32)]


def bert():
    transformers.set_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    config = transformers.BertConfig(vocab_size=9, num_attention_heads=1, **sizes)
    return transformers.BertForSequenceClassification(config)


@pytest.mark.parametrize("with_lora", [False, True])
def test_trainer(with_lora, tmp_path):
    def run(is_ours, save=None, resume=None):
        model = recipe("PEFT", TORCHS, model=bert(), peft=peft).model if with_lora else bert()
        arguments = transformers.TrainingArguments(
            save or tmp_path / "resumed",
            learning_rate=5e-3,
            weight_decay=0.1,
            adam_beta2=0.9,
            adam_epsilon=1e-5,
            max_steps=8,
            save_steps=4,
            remove_unused_columns=False,
            use_cpu=True,
            report_to=[],
            disable_tqdm=True,
        )
        names = {"model": model, "arguments": arguments, "data": ROWS, "transformers": transformers}
        trainer = recipe("Hugging Face Trainer", OURS, **names).trainer
        trainer = trainer if is_ours else transformers.Trainer(model, arguments, train_dataset=ROWS)
        trainer.train(resume and str(resume / "checkpoint-4"))
        assert isinstance(trainer.optimizer.optimizer, OURS) == is_ours
        return model.state_dict()

    check(run, tmp_path)


def plain_loop(model, optimizers, backward, save, resume):
    def step(number):
        backward(number)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()

    parts = [model, *optimizers]
    loop(step, *savers(parts), save, resume)
    return model.state_dict()


def savers(parts):
    def load(path):
        for part, state in zip(parts, torch.load(path), strict=True):
            part.load_state_dict(state)

    return lambda path: torch.save([part.state_dict() for part in parts], path), load


def test_peft_in_a_loop(tmp_path):
    inputs = {name: torch.tensor([row[name] for row in ROWS]) for name in ROWS[0]}

    def run(is_ours, save=None, resume=None):
        made = recipe("PEFT", OURS if is_ours else TORCHS, model=bert().eval(), peft=peft)
        model = made.model.eval()
        return plain_loop(
            model, [made.optimizer], lambda _: model(**inputs).loss.backward(), save, resume
        )

    check(run, tmp_path)


def test_accelerate(tmp_path):
    def run(is_ours, save=None, resume=None):
        made = recipe(
            "accelerate", OURS if is_ours else TORCHS, model=network(), accelerate=accelerate
        )
        accelerator, model = made.accelerator, made.model

        def step(number):
            accelerator.backward(model(batch(number).to(accelerator.device)).square().mean())
            made.optimizer.step()
            made.optimizer.zero_grad()

        loop(step, accelerator.save_state, accelerator.load_state, save, resume)
        return model.state_dict()

    check(run, tmp_path)


class Finetuned(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.backbone, self.head = network(), torch.nn.Linear(2, 1)

    def training_step(self, x, _):
        return (self.head(self.backbone(x)) - 1).square().mean()


def fit(is_ours, folder, resume, callbacks=()):
    module = recipe("Lightning", OURS if is_ours else TORCHS, YourModule=Finetuned).Module()
    trainer = lightning.Trainer(
        accelerator="cpu",
        max_epochs=4,
        callbacks=[*callbacks, ModelCheckpoint(folder, "{epoch}", save_top_k=-1)],
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    data = torch.utils.data.DataLoader(list(map(batch, range(3))), batch_size=None)
    trainer.fit(module, data, ckpt_path=resume and resume / "epoch=1.ckpt", weights_only=False)
    assert len(trainer.optimizers[0].param_groups) == 1 + len(callbacks)
    return module.state_dict()


def test_lightning(tmp_path):
    def run(is_ours, save=None, resume=None):
        return fit(is_ours, save or tmp_path / "resumed", resume)

    check(run, tmp_path)


def test_lightning_with_a_callback_that_writes_the_groups(tmp_path):
    """The callback does not resume to the unbroken run's weights, so like is compared with like."""
    for resume in (None, tmp_path / "False-True"):
        ours, stock = (
            fit(is_ours, tmp_path / f"{is_ours}-{not resume}", resume, [BackboneFinetuning(1)])
            for is_ours in (True, False)
        )
        torch.testing.assert_close(ours, stock, rtol=1e-5, atol=1e-6)


def test_lightning_and_fabric_show_the_norm():
    norms = []

    class Clipped(Finetuned):
        def configure_optimizers(self):
            return OURS(self.parameters(), max_grad_norm=0.1)

        def on_train_batch_end(self, *_):
            grads = [param.grad for param in self.parameters()]
            norms.append((self.optimizers().grad_norm, torch.nn.utils.get_total_norm(grads).item()))

    quiet = dict.fromkeys(["logger", "enable_progress_bar", "enable_checkpointing"], False)
    data = torch.utils.data.DataLoader(list(map(batch, range(3))), batch_size=None)
    lightning.Trainer(accelerator="cpu", max_epochs=1, **quiet).fit(Clipped(), data)

    fabric, model = lightning.Fabric(accelerator="cpu"), network()
    model, optimizer = fabric.setup(model, OURS(model.parameters(), max_grad_norm=0.1))
    fabric.backward(model(batch(0)).square().mean())
    expected = torch.nn.utils.get_total_norm([param.grad for param in model.parameters()])
    optimizer.step()
    optimizer.zero_grad()
    assert len(norms) == 3 and all(param.grad is None for param in model.parameters())
    for found, total in [*norms, (optimizer.grad_norm, expected.item())]:
        assert found == pytest.approx(total, rel=1e-5)


def test_stable_baselines3(tmp_path):
    options = {"n_steps": 64, "batch_size": 32, "n_epochs": 2, "seed": 0, "device": "cpu"}

    def run(is_ours, save=None, resume=None):
        made = recipe(
            "stable-baselines3", None, stable_baselines3=stable_baselines3, options=options
        )
        agent = (
            made.agent if is_ours else stable_baselines3.PPO("MlpPolicy", "CartPole-v1", **options)
        )
        assert isinstance(agent.policy.optimizer, ferrostep.torch.Adam) == is_ours

        def learn(number):
            agent.set_random_seed(number)
            agent.learn(64)

        loop(learn, agent.save, lambda path: agent.set_parameters(str(path)), save, resume)
        return agent.policy.state_dict()

    check(run, tmp_path)
    reloaded = stable_baselines3.PPO.load(tmp_path / "ours", device="cpu")
    assert isinstance(reloaded.policy.optimizer, ferrostep.torch.Adam)


@pytest.fixture
def streams(monkeypatch):
    """Without a GPU, gives torchao's wrapper idle streams and memory that is not pinned."""
    if DEVICE == "cuda":
        return

    class Stream:
        def __getattr__(self, name):
            return lambda *_: self

    class Torch:
        cuda = types.SimpleNamespace(
            Stream=Stream, current_stream=Stream, stream=contextlib.nullcontext
        )

        def empty_like(self, tensor, pin_memory, **options):
            return torch.empty_like(tensor, **options)

        def __getattr__(self, name):
            return getattr(torch, name)

    monkeypatch.setattr(cpu_offload, "torch", Torch())
    monkeypatch.setattr(cpu_offload, "get_available_devices", lambda: ["cuda"])


def test_torchao_offload(streams, tmp_path):
    def run(is_ours, save=None, resume=None):
        model = network().to(DEVICE)
        if resume:
            # The wrapper copies the weights when it is built.
            model.load_state_dict(torch.load(resume)[0])
        made = recipe("torchao's CPUOffloadOptimizer", OURS if is_ours else TORCHS, model=model)
        assert made.optimizer.d_opt and made.optimizer.optim_dict

        def backward(number):
            model(batch(number).to(DEVICE)).square().mean().backward()

        return plain_loop(model, [made.optimizer], backward, save, resume)

    check(run, tmp_path)
    with pytest.raises(ValueError, match=r"CPUOffloadOptimizer.*joint norm"):
        cpu_offload.CPUOffloadOptimizer(network().to(DEVICE).parameters(), OURS, max_grad_norm=1.0)


def test_a_step_inside_backward(tmp_path):
    def run(is_ours, save=None, resume=None):
        model = network()
        made = recipe("A step inside backward", OURS if is_ours else TORCHS, model=model)
        parts = [model, *made.optimizers.values()]
        loop(lambda n: model(batch(n)).square().mean().backward(), *savers(parts), save, resume)
        assert all(param.grad is None for param in model.parameters())
        return model.state_dict()

    check(run, tmp_path)
