"""Models that earlier releases stored keep their columns, resume, and go on learning."""

import json
import pickle
import shutil
from pathlib import Path

import make_model_samples as made
import pytest

import ferrostep as fs

HERE = Path(__file__).parent
each_version = pytest.mark.parametrize("version", ["v1", "v2"])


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


@pytest.mark.parametrize(("version", "epochs"), [("v1", 1), ("v2", 4)])
def test_pickles_mean_what_they_did(version, epochs):
    history, batching = pickle.loads((HERE / version / "objects.pickle").read_bytes())
    assert history.chosen is None and len(history.loss) == 2
    assert len(fs.Router().train(made.DATA, made.PLAIN, batching=batching).loss) == epochs


def test_a_run_that_chose_its_epochs_resumes(tmp_path):
    run, seen = shutil.copytree(HERE / "v2/chosen-run", tmp_path / "run"), []
    resumed = fs.Router().train(made.DATA, checkpoint=run, callback=seen.append)
    assert resumed.loss == pytest.approx(fs.Router().train(made.DATA).loss, rel=0.02)
    assert seen[0].epoch == 3


@pytest.mark.parametrize("name", ["tokenizer", "router", "scorer"])
def test_updates_go_on(name):
    model = fs.load(HERE / f"v2/{name}.safetensors")
    losses = [model.update(made.DATA), model.update(made.DATA)]
    assert losses == pytest.approx(expected("v2")[name], rel=1e-4)
