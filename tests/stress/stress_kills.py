"""Kills writers at random moments. What is on disk must always open."""

import multiprocessing
import random
import time

import pytest

import ferrostep as fs

from support import bits_of, clustered

DATA = clustered(500, 600)
fork = multiprocessing.get_context("fork")


def kill_soon(work, delay):
    child = fork.Process(target=work)
    child.start()
    time.sleep(delay)
    child.kill()
    child.join()
    assert child.exitcode == -9


def test_200_kills_while_checkpointing(tmp_path):
    """The child stops after each epoch, so most of its time goes into loading and saving."""
    config, delays = fs.TrainingConfig(num_epochs=10**6, batch_size=250), random.Random(0)

    def stop(epoch):
        raise StopIteration

    def one_more_epoch():
        model = fs.ContinuousTokenizer(600, 200)
        return model, model.train(DATA, config, checkpoint=tmp_path, callback=stop)

    def for_ever():
        while True:
            one_more_epoch()

    one_more_epoch()
    torn_writes = 0
    for _ in range(200):
        kill_soon(for_ever, delays.uniform(0.01, 0.1))
        torn_writes += len(list(tmp_path.iterdir())) > 1
        assert fs.load(tmp_path).input_dim == 600
    (resumed, history), unbroken = one_more_epoch(), fs.ContinuousTokenizer(600, 200)
    assert unbroken.train(DATA, config.replace(num_epochs=len(history.loss))).loss == history.loss
    assert bits_of(resumed) == bits_of(unbroken)
    assert torn_writes > 10 and len(list(tmp_path.iterdir())) == 1


@pytest.mark.parametrize("name", ["a.jsonl", "a.json.gz", "a.parquet", "a.arrow"])
def test_50_kills_while_writing_examples(name, tmp_path):
    versions, delays = [DATA, DATA[::-1][:300]], random.Random(0)

    def for_ever():
        while True:
            for data in versions:
                data.write(tmp_path / name)

    DATA.write(tmp_path / name)
    for _ in range(50):
        kill_soon(for_ever, delays.uniform(0.005, 0.15))
        assert fs.ExampleSet.read(tmp_path / name) in versions


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet", "a.arrow"])
def test_50_kills_while_reading_to_disk(name, tmp_path, monkeypatch):
    (tmp_path / "scratch").mkdir()
    monkeypatch.setenv("FERROSTEP_TMPDIR", str(tmp_path / "scratch"))
    delays = random.Random(0)

    def for_ever():
        while True:
            assert fs.ExampleSet.read(tmp_path / name, storage="disk") == DATA

    DATA.write(tmp_path / name)
    for _ in range(50):
        kill_soon(for_ever, delays.uniform(0.005, 0.05))
        assert not any((tmp_path / "scratch").iterdir())
