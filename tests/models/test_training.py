"""The loop around the models: validation, stopping, checkpoints and signals."""

import os
import pickle
import signal
import subprocess
import time

import numpy as np
import pytest
import safetensors.numpy

import ferrostep as fs

from support import MODELS, ROOT, bits_of, clustered, normal, python, python_command

DATA = clustered(quality=np.linspace(0, 1, 300))
SHORT = fs.TrainingConfig(num_epochs=6)
CHECKPOINT = "checkpoint.safetensors"
posix_only = pytest.mark.skipif(os.name != "posix", reason="uses signals and limits")
each_model = pytest.mark.parametrize("name", MODELS)


def raising(error, at):
    def callback(epoch):
        if epoch.epoch == at:
            raise error

    return callback


@each_model
def test_the_callback_sees_each_epoch_and_the_model(name):
    model, seen = MODELS[name](), []
    history = model.train(
        DATA,
        SHORT,
        validation=DATA[:50],
        callback=lambda epoch: seen.append((epoch, bits_of(model))),
    )
    epochs, weights = zip(*seen, strict=True)
    assert list(epochs) == list(map(fs.Epoch, range(1, 7), history.loss, history.validation_loss))
    assert len(set(weights)) == 6 and weights[-1] == bits_of(model)
    stopped = model.train(DATA, SHORT, callback=raising(StopIteration, 2))
    assert stopped.stopped_early and len(stopped.loss) == 2


def test_the_validation_loss_is_the_real_one():
    model, held_out = MODELS["tokenizer"](), clustered(700, seed=1)
    assert model.train(DATA, SHORT, validation=held_out).validation_loss[-1] == pytest.approx(
        model.evaluate(held_out).mse, rel=1e-5
    )


@each_model
def test_early_stopping_keeps_the_best_weights(name):
    def noisy(seed):
        x = normal(40, 20, seed=seed)
        score = x.sum(axis=1) / 2 + normal(40, seed=seed + 2)
        route = np.where(score > 0, "a", "b") if name == "router" else None
        return fs.ExampleSet.from_arrays(x, route=route, reward=score)

    noise = [noisy(0), noisy(1)]
    model, seen = MODELS[name](20), []
    history = model.train(
        noise[0],
        fs.TrainingConfig(learning_rate=0.02),
        batching=fs.BatchConfig(epochs=900, early_stopping_patience=3, min_quality_improvement=0),
        validation=noise[1],
        callback=lambda _: seen.append(bits_of(model)),
    )
    assert (
        history.stopped_early
        and history.best_epoch == np.argmin(history.validation_loss) + 1 == len(seen) - 3
    )
    assert bits_of(model) == seen[history.best_epoch - 1]


@each_model
@pytest.mark.parametrize("has_validation", [True, False])
@pytest.mark.parametrize("is_resumed", [False, True])
def test_early_stopping_never_ends_worse_than_it_began(name, has_validation, is_resumed, tmp_path):
    model = MODELS[name]()
    mixed = clustered(route=np.roll(DATA.route, 1), quality=np.linspace(0, 1, 300))
    model.train(mixed, fs.TrainingConfig(learning_rate=0.01))
    before, config = bits_of(model), fs.TrainingConfig(learning_rate=1)
    options = {
        "batching": fs.BatchConfig(early_stopping_patience=3),
        "validation": mixed if has_validation else None,
        "checkpoint": tmp_path,
    }
    if is_resumed:
        with pytest.raises(ZeroDivisionError):
            model.train(mixed, config, callback=raising(ZeroDivisionError, 2), **options)
    assert model.train(mixed, config, **options).best_epoch == 0 and bits_of(model) == before


@pytest.mark.parametrize(
    "copy",
    [
        lambda config: config,
        lambda config: pickle.loads(pickle.dumps(config)),
        lambda config: config.replace(drop_last=False),
    ],
)
@pytest.mark.parametrize(
    ("batching", "epochs", "size"),
    [
        (fs.BatchConfig(early_stopping_patience=50), 7, 100),
        (fs.BatchConfig(epochs=1), 1, 100),
        (fs.BatchConfig(batch_size=32), 7, 32),
        (fs.BatchConfig().replace(epochs=2), 2, 100),
        (fs.BatchConfig.from_json('{"epochs": 3}'), 3, 100),
        (fs.BatchConfig.from_dict({"batch_size": 9}), 7, 9),
        (fs.BatchConfig.from_json(fs.BatchConfig().to_json()), 1, 32),
        (fs.BatchConfig.single_pass(), 1, 300),
    ],
)
def test_a_setting_left_out_follows_the_training_config(batching, epochs, size, copy):
    config = fs.TrainingConfig(num_epochs=7, batch_size=100)
    plain = fs.Router().train(DATA, fs.TrainingConfig(num_epochs=epochs, batch_size=size))
    assert copy(batching) == batching and copy(batching).to_json() == batching.to_json()
    history = fs.Router().train(DATA, config, batching=copy(batching))
    assert history.loss == pytest.approx(plain.loss, rel=1e-6)


@each_model
def test_divergence_names_the_step_and_keeps_what_was_good(name, tmp_path):
    model, seen = MODELS[name](), []
    config = fs.TrainingConfig(learning_rate=1, weight_decay=2.05, eps=1e6)
    with pytest.raises(FloatingPointError, match=r"diverged at step \d+"):
        model.train(
            DATA, config, checkpoint=tmp_path, callback=lambda _: seen.append(bits_of(model))
        )
    assert (
        bits_of(model) == seen[-1]
        and np.isfinite(np.frombuffer(bits_of(fs.load(tmp_path)), np.float32)).all()
    )


@pytest.mark.parametrize(
    ("name", "data", "options", "message"),
    [
        ("tokenizer", clustered(width=5), {}, "5 values.* 12"),
        ("tokenizer", DATA[:0], {}, "no examples"),
        ("tokenizer", DATA[:5], {"batching": fs.BatchConfig(drop_last=True)}, "drop_last"),
        ("router", clustered(route=None), {}, "route"),
        ("router", clustered(quality=0), {}, "quality"),
        ("router", DATA, {"validation": clustered(route="new")}, "validation"),
        ("scorer", clustered(weight=0), {}, "weight"),
        ("scorer", DATA, {"validation": clustered(width=5)}, "validation"),
        ("scorer", DATA, {"max_grad_norm": -1}, "max_grad_norm"),
    ],
)
def test_a_refused_run_changes_nothing(name, data, options, message):
    model = MODELS[name]()
    before = model.__getstate__()
    with pytest.raises(ValueError, match=message):
        model.train(data, **options)
    assert model.__getstate__() == before


@each_model
@pytest.mark.parametrize("resumed_by", ["a new model", "the same model", "the loaded checkpoint"])
def test_an_interrupted_run_resumes_to_the_same_bits(name, resumed_by, tmp_path):
    options = {
        "batching": fs.BatchConfig(epochs=8, early_stopping_patience=50),
        "validation": DATA[:40],
        "sampling": "balanced",
        "schedule": fs.Schedule(5, "linear"),
    }
    straight, model, seen = MODELS[name](), MODELS[name](), []
    expected = straight.train(DATA, **options)
    with pytest.raises(ZeroDivisionError):
        model.train(DATA, checkpoint=tmp_path, callback=raising(ZeroDivisionError, 3), **options)
    model = {"a new model": MODELS[name](), "the same model": model}.get(resumed_by) or fs.load(
        tmp_path
    )
    for _ in range(2):
        assert model.train(DATA, checkpoint=tmp_path, callback=seen.append, **options) == expected
        assert bits_of(model) == bits_of(straight)
    assert [epoch.epoch for epoch in seen] == [4, 5, 6, 7, 8]
    assert "optimizer.0.exp_avg" in safetensors.numpy.load_file(tmp_path / CHECKPOINT)


def test_a_finished_run_can_be_extended(tmp_path):
    fs.Router().train(DATA, SHORT, checkpoint=tmp_path)
    longer = SHORT.replace(num_epochs=9)
    assert fs.Router().train(DATA, longer, checkpoint=tmp_path) == fs.Router().train(DATA, longer)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"data": DATA[1:]}, "data"),
        ({"config": SHORT.replace(beta1=0.5)}, "beta1 was 0.9 and is now 0.5"),
        ({"config": SHORT.replace(num_epochs=2)}, "past the 2 epochs"),
        ({"validation": DATA}, "validation"),
        ({"model": fs.Router()}, "another run"),
        ({"model": fs.ContinuousTokenizer(12, 3, seed=1)}, "seed"),
        ({"model": fs.ContinuousTokenizer(12, 4)}, "other weights"),
        ({"edit": lambda saved: saved[:-1]}, "damaged"),
        ({"edit": lambda saved: saved[:-1] + bytes([saved[-1] ^ 1])}, "checksum"),
        ({"edit": lambda saved: saved.replace(b'version\\":3', b'version\\":4')}, "newer"),
    ],
)
def test_other_checkpoints_are_refused_and_kept(change, message, tmp_path):
    MODELS["tokenizer"]().train(DATA, SHORT, checkpoint=tmp_path)
    arguments = {"data": DATA, "config": SHORT, "checkpoint": tmp_path, **change}
    saved = arguments.pop("edit", bytes)((tmp_path / CHECKPOINT).read_bytes())
    (tmp_path / CHECKPOINT).write_bytes(saved)
    with pytest.raises(ValueError, match=message):
        arguments.pop("model", MODELS["tokenizer"]()).train(**arguments)
    assert (tmp_path / CHECKPOINT).read_bytes() == saved


def test_one_run_at_a_time(tmp_path):
    model = fs.Router()
    with pytest.raises(ValueError, match="another run is using"):
        model.train(
            DATA,
            checkpoint=tmp_path,
            callback=lambda _: fs.Router().train(DATA, checkpoint=tmp_path),
        )
    with pytest.raises(RuntimeError, match="already being trained"):
        model.train(DATA, callback=lambda _: model.train(DATA))


@posix_only
def test_a_full_disk_leaves_the_previous_checkpoint(tmp_path):
    code = """
        import os, resource, sys, ferrostep as fs, support
        def fill(epoch):
            resource.setrlimit(resource.RLIMIT_FSIZE, (500, 500))
        try:
            fs.Router().train(support.clustered(), checkpoint=sys.argv[1], callback=fill)
        except OSError as error:
            print(error.strerror, os.listdir(sys.argv[1]), fs.load(sys.argv[1]).routes)
    """
    assert python(code, tmp_path) == f"File too large ['{CHECKPOINT}'] ['a', 'b', 'c']"


LONG_RUN = """
    import hashlib, sys, ferrostep as fs, support
    model = fs.ContinuousTokenizer(200, 40)
    config = fs.TrainingConfig(num_epochs=int(sys.argv[2]))
    history = model.train(support.clustered(4000, 200), config, checkpoint=sys.argv[1])
    print(hashlib.sha256(support.bits_of(model) + repr(history).encode()).hexdigest())
"""


@posix_only
@pytest.mark.parametrize(("sent", "code"), [("SIGINT", -2), ("SIGTERM", 143), ("SIGKILL", -9)])
def test_a_rerun_after_a_signal_ends_with_the_bits_of_an_unbroken_run(sent, code, tmp_path):
    file = tmp_path / "broken" / CHECKPOINT
    with subprocess.Popen(
        python_command(LONG_RUN, file.parent, 10**6), cwd=ROOT / "tests", stderr=subprocess.DEVNULL
    ) as run:
        while not file.exists() and run.poll() is None:
            time.sleep(0.002)
        run.send_signal(getattr(signal, sent))
        assert run.wait(60) == code
    assert python(LONG_RUN, file.parent, 300) == python(LONG_RUN, tmp_path / "unbroken", 300)


@posix_only
@pytest.mark.parametrize("work", ["train", "read"])
def test_ctrl_c_interrupts_long_work(work, tmp_path):
    """Neither job would end by itself within the test's time-out."""
    DATA.write(tmp_path / "data.jsonl")
    code = """
        import os, signal, sys, threading, ferrostep as fs, support
        def feed():
            text = open(sys.argv[2] + "/data.jsonl", "rb").read()
            with open(sys.argv[2] + "/pipe", "wb") as pipe:
                for _ in range(20_000):
                    pipe.write(text)
                    threading.Event().wait(0.01)
        threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
        try:
            if sys.argv[1] == "train":
                fs.Router().train(support.clustered(), fs.TrainingConfig(num_epochs=10**9))
            else:
                os.mkfifo(sys.argv[2] + "/pipe")
                threading.Thread(target=feed, daemon=True).start()
                fs.ExampleSet.read(sys.argv[2] + "/pipe")
        except KeyboardInterrupt:
            print("interrupted", flush=True)
            os._exit(0)
    """
    assert python(code, work, tmp_path) == "interrupted"


def test_the_progress_bar_stays_out_of_logs(capfd):
    fs.Router().train(DATA, SHORT)
    assert capfd.readouterr() == ("", "")
    fs.Router().train(DATA, SHORT, progress=True)
    assert "60/60" in capfd.readouterr().err


def test_a_batch_that_weighs_nothing_still_moves_the_schedule():
    def step_size(weights):
        data = fs.ExampleSet.from_arrays(np.ones((4, 1)), route=list("abab"), weight=weights)
        model, batching = fs.Router(), fs.BatchConfig(batch_size=1, epochs=1, shuffle=False)
        model.train(data, batching=batching, schedule=fs.Schedule(warmup_steps=4))
        return abs(model.bias[0])

    assert step_size([0, 0, 0, 1]) == pytest.approx(4 * step_size([1, 0, 0, 0]))
