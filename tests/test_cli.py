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


@pytest.mark.parametrize("kind", [fs.Router, fs.Scorer])
def test_with_no_epoch_count_the_model_chooses(kind, run, digits, tmp_path):
    command, model = f"train {kind.__name__.lower()} DIGITS --out m", kind()
    chosen = model.train(digits).chosen
    assert run(f"{command} --json")["chosen"]["method"] == chosen.method
    assert bits_of(fs.load("m")) == bits_of(model) and chosen.method in run(command)
    (tmp_path / "rate.json").write_text('{"learning_rate": 0.03}')
    summary = run(f"{command} --config rate.json --batch-size 500 --json")
    assert (summary["chosen"]["method"], summary["chosen"]["batch_size"]) == ("held_out", 500)
    assert "chosen" not in run(f"{command} --early-stopping-patience 1 --json")


@pytest.mark.parametrize(
    "again", ["tokenizer DIGITS --from m", "--from m DIGITS", "tokenizer --from m DIGITS"]
)
def test_train_from_a_saved_model(again, run, digits):
    run("train tokenizer DIGITS --embed-dim 4 --num-epochs 1 --seed 3 --out m")
    model = fs.load("m")
    assert "not a router" in run("train router DIGITS --from m --out m", code=1)
    assert "has 4" in run("train DIGITS --from m --embed-dim 5 --out m", code=1)
    run(f"train {again} --num-epochs 2 --out m")
    model.train(digits, fs.TrainingConfig(num_epochs=2))
    assert bits_of(fs.load("m")) == bits_of(model)


@pytest.mark.filterwarnings("default:.*skipped")
def test_train_takes_reading_options(run, tmp_path):
    rows = [{"v": [at % 2, 1], "label": at % 2, "id": at} for at in range(20)] + [{"v": "bad"}]
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    options = "--column embedding=v --column route=label --column quality= --extra id"
    summary = run(f"train router a.jsonl {options} --on-error skip --out m --json")
    assert (summary["rows"], summary["metrics"]["accuracy"]) == (20, 1)


@pytest.fixture
def scorer(run, tmp_path):
    x, model = np.linspace(0, 1, 50)[:, None], fs.Scorer()
    model.train(fs.ExampleSet.from_outcomes(x, {"a,b=%s": 1 - x[:, 0], "big": np.ones(50)}))
    model.save("scorer")
    rows = [{"embedding": [0.25], "id": 2**63 - 1, "text": "é\n"}, {"embedding": [0.75], "id": 7}]
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return model


@pytest.mark.parametrize(
    "costs", ["--cost a,b=%s=0 --cost big=0.5", '--costs {"big":0.5,"a,b=%s":0}']
)
def test_predict_takes_costs_and_needs_only_embeddings(costs, scorer, run):
    results = run(f"predict scorer a.jsonl {costs} --json")
    assert [result["best_route"] for result in results] == ["a,b=%s", "big"]
    rewards = np.float32([list(result["rewards"].values()) for result in results])
    assert (rewards == scorer.predict([[0.25], [0.75]])).all()
    assert "no cost for route" in run("predict scorer a.jsonl --cost big=1", code=1)
    assert "ROUTE=X" in run("predict scorer a.jsonl --cost big=free", code=1)


def test_predict_echoes_extras(scorer, run):
    fs.ContinuousTokenizer(1, 2).save("tokenizer")
    run("train router a.jsonl --column quality= --column route=id --out router")
    for model, key in {"scorer": "best_route", "tokenizer": "code", "router": "route"}.items():
        lines = run(f"predict {model} a.jsonl --extra id --extra text").splitlines()
        first, second = map(json.loads, lines)
        assert list(first)[:3] == ["id", "text", key]
        assert (first["id"], first["text"], second["text"]) == (2**63 - 1, "é\n", None)
    assert "rename" in run("predict tokenizer a.jsonl --extra code=id", code=1)
    assert "needs a scorer" in run("predict router a.jsonl --cost 7=1", code=1)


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
        ("train DIGITS --out m", "kind of model"),
        ("train router DIGITS --out m --column embeding=v", '"embedding"'),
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
