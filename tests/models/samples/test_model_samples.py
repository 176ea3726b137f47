"""Models that earlier releases stored keep their columns, resume, and go on learning."""

import json
import pickle
import shutil
from pathlib import Path

import make_model_samples as made
import pytest

import ferrostep as fs

HERE = Path(__file__).parent
each_version = pytest.mark.parametrize("version", ["v1", "v2", "v3"])
since_v2 = pytest.mark.parametrize("version", ["v2", "v3"])


def expected(version):
    return json.loads((HERE / version / "expected.json").read_text())


@each_version
def test_routes_that_are_numbers_keep_their_stored_order(version, tmp_path):
    run, saved = shutil.copytree(HERE / version / "plain-run", tmp_path / "run"), expected(version)
    assert fs.load(run).predict_proba(made.DATA)[0] == pytest.approx(saved["first"], rel=1e-5)
    resumed = fs.Router()
    assert resumed.train(made.DATA, made.PLAIN, checkpoint=run).loss == pytest.approx(
        fs.Router().train(made.DATA, made.PLAIN).loss, rel=1e-4
    )
    resumed.update(made.DATA)
    assert resumed.routes == saved["routes"] and resumed.evaluate(made.DATA).accuracy == 1


@pytest.mark.parametrize(("version", "epochs"), [("v1", 1), ("v2", 4), ("v3", 4)])
def test_pickles_mean_what_they_did(version, epochs):
    history, batching = pickle.loads((HERE / version / "objects.pickle").read_bytes())
    assert history.chosen is None and len(history.loss) == 2
    assert len(fs.Router().train(made.DATA, made.PLAIN, batching=batching).loss) == epochs


@since_v2
def test_a_run_that_chose_its_epochs_resumes(version, tmp_path):
    run, seen = shutil.copytree(HERE / version / "chosen-run", tmp_path / "run"), []
    resumed = fs.Router().train(made.DATA, checkpoint=run, callback=seen.append)
    assert resumed.loss == pytest.approx(fs.Router().train(made.DATA).loss, rel=0.02)
    assert seen[0].epoch == 3


@pytest.mark.parametrize("name", ["tokenizer", "router", "scorer"])
@since_v2
def test_updates_go_on(version, name):
    model = fs.load(HERE / f"{version}/{name}.safetensors")
    losses = [model.update(made.DATA), model.update(made.DATA)]
    assert losses == pytest.approx(expected(version)[name], rel=1e-4)


@pytest.mark.parametrize("kind", [fs.Router, fs.Scorer])
def test_hidden_layers_go_on_and_resume(kind, tmp_path):
    name = f"hidden-{kind.__name__.lower()}"
    model = fs.load(HERE / f"v3/{name}.safetensors")
    losses = [model.update(made.DATA, made.PLAIN), model.update(made.DATA, made.PLAIN)]
    assert losses == pytest.approx(expected("v3")[name], rel=1e-4)
    run, seen = shutil.copytree(HERE / f"v3/{name}-run", tmp_path / "run"), []
    resumed = kind(hidden=made.HIDDEN).train(
        made.DATA, made.PLAIN, checkpoint=run, callback=seen.append
    )
    whole = kind(hidden=made.HIDDEN).train(made.DATA, made.PLAIN)
    assert resumed.loss == pytest.approx(whole.loss, rel=1e-3) and seen[0].epoch == 3
