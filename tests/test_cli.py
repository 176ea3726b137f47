import json
import subprocess
import sys

import numpy as np
import pytest
from tensorboardX.proto.event_pb2 import Event

import ferrostep as fs
from ferrostep.cli import main

from support import DIGITS, bits_of, python, varied_examples


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(command, code=0):
        assert main([str(DIGITS) if word == "DIGITS" else word for word in command.split()]) == code
        printed = capsys.readouterr()
        return (
            printed.err if code else json.loads(printed.out) if "--json" in command else printed.out
        )

    return run


def test_train_is_the_librarys_run(run, digits, tmp_path):
    (tmp_path / "config.json").write_text(
        '\ufeff{"learning_rate": 0.01, "num_epochs": 50}\r\n', encoding="utf-8"
    )
    summary = run(
        "train tokenizer DIGITS --embed-dim 8 --out m --config config.json"
        " --num-epochs 3 --seed 2 --json"
    )
    model = fs.ContinuousTokenizer(64, 8, seed=2)
    model.train(digits, fs.TrainingConfig(learning_rate=0.01, num_epochs=3))
    assert bits_of(fs.load("m")) == bits_of(model) and summary["simd"] == fs.simd_level()
    assert summary["metrics"] == run("evaluate m DIGITS --json") == vars(model.evaluate(digits))
    assert (np.float32(run("predict m DIGITS --json")) == model.encode(digits)).all()


def test_router_and_scorer(run, digits):
    assert "accuracy" in run("train router DIGITS --num-epochs 2 --out router.safetensors")
    assert run("predict router.safetensors DIGITS").splitlines() == fs.load(
        "router.safetensors"
    ).predict(digits)
    assert run("inspect router.safetensors --json")["routes"] == list("0123456789")
    run("train scorer DIGITS --num-epochs 2 --out scorer")
    assert run("predict scorer DIGITS --json")[0] == {
        "best_route": "0",
        "rewards": dict.fromkeys("0123456789", 1),
    }


def test_plot_and_tensorboard(run, tmp_path):
    summary = run(
        "train router DIGITS --validation DIGITS --num-epochs 2 --out m"
        " --plot p.png --tensorboard logs --json"
    )
    assert (tmp_path / "p.png").read_bytes().startswith(b"\x89PNG")
    log, values = next((tmp_path / "logs").iterdir()).read_bytes(), {}
    while log:
        end = 12 + int.from_bytes(log[:8], "little")
        event, log = Event.FromString(log[12:end]), log[end + 4 :]
        values.update(
            {(value.tag, event.step): value.simple_value for value in event.summary.value}
        )
    assert len(values) == 4 and values["loss/training", 2] == pytest.approx(summary["loss"])


def test_inspect_and_convert(run):
    fs.ExampleSet(varied_examples()).write("a.jsonl")
    run("convert a.jsonl b.parquet")
    assert run("convert b.parquet c.json.gz --column reward= --json")["rows"] == 30
    assert list(fs.ExampleSet.read("c.json.gz")) == [
        example.replace(reward=None) for example in varied_examples()
    ]
    assert 'gr"oß\\n},{' in run("inspect a.jsonl")
    assert run("inspect DIGITS --json")["routes"]["3"] == 183


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("train router missing.jsonl --out m", "missing.jsonl: No such file"),
        ("train router bad.jsonl --out m", "bad.jsonl, line 2"),
        ("train router DIGITS --out no/folder/m", "no/folder/m"),
        ("train router bad.jsonl --out bad.jsonl", "is an input"),
        ("train router DIGITS --out m --config bad.jsonl", "bad.jsonl"),
        ("train router DIGITS --out m --beta1 1", "beta1"),
        ("train router DIGITS --out m --sampling odd", "sampling"),
        ("train router DIGITS --out m --plot p.doc", "png"),
        ("train tokenizer DIGITS --out m", "--embed-dim"),
        ("train tokenizer DIGITS --out m --embed-dim 4 --learning-rate 1e9", "diverged at step"),
        ("evaluate bad.jsonl DIGITS", "not a ferrostep file"),
        ("convert DIGITS m", ".parquet"),
    ],
)
def test_bad_input_gets_one_line_and_writes_nothing(command, message, run, tmp_path):
    (tmp_path / "bad.jsonl").write_text('{"embedding":[1],"quality":1}\n{"embedding"\n')
    (line,) = run(command, code=1).splitlines()
    assert line.startswith("ferrostep: error: ") and message in line
    assert [path.name for path in tmp_path.iterdir()] == ["bad.jsonl"]


def test_a_closed_pipe_is_quiet(tmp_path):
    fs.ContinuousTokenizer(64, 64).save(tmp_path / "m")
    command = [sys.executable, "-m", "ferrostep", "predict", tmp_path / "m", DIGITS]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        assert process.stderr.read() == b""


def test_importing_loads_nothing_heavy():
    code = """
        import sys, ferrostep.cli
        print({"torch", "pyarrow", "boto3", "botocore", "matplotlib", "tqdm"} & set(sys.modules))
    """
    assert python(code) == "set()"


@pytest.mark.parametrize(
    ("module", "use", "extra"),
    [
        ("torch", "import ferrostep.torch", "torch"),
        ("pyarrow", "fs.ExampleSet.read('a.parquet')", "arrow"),
        ("matplotlib", "fs.History([1], [], 1, False, 0).plot('a.png')", "plot"),
    ],
)
def test_a_missing_extra_is_named(module, use, extra):
    code = f"""
        import sys, ferrostep as fs
        sys.modules[{module!r}] = None
        try:
            {use}
        except ImportError as error:
            print(error)
    """
    assert f"ferrostep[{extra}]" in python(code)
