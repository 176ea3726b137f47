import copy
import pickle

import numpy as np
import pytest
import safetensors.numpy

import ferrostep as fs

from support import MODELS, bits_of, clustered, normal

DATA = clustered(quality=np.linspace(0, 1, 300))
SHORT = fs.TrainingConfig(num_epochs=3)


def trained(name, data=DATA):
    model = MODELS[name]()
    model.train(data, SHORT)
    return model


@pytest.mark.parametrize("shape", [(12,), (0, 12), (1, 12), (50_001, 12)])
def test_outputs_are_the_numpy_expressions(shape):
    x, close = normal(*shape, dtype=float), {"rtol": 1e-4, "atol": 1e-5}
    tokenizer, router, scorer = map(trained, MODELS)
    np.testing.assert_allclose(tokenizer.encode(x), x @ tokenizer.encoder, **close)
    np.testing.assert_allclose(
        tokenizer.decode(x[..., :3]), x[..., :3] @ tokenizer.decoder, **close
    )
    powers = np.exp(x @ router.weights + router.bias)
    np.testing.assert_allclose(
        router.predict_proba(x), powers / powers.sum(-1, keepdims=True), **close
    )
    assert router.predict(x) == np.array(router.routes)[powers.argmax(-1)].tolist()
    rewards = x @ scorer.weights + scorer.bias
    np.testing.assert_allclose(scorer.predict(x), rewards, **close)
    np.testing.assert_allclose(scorer.predict(x, "b"), rewards[..., 1], **close)
    assert scorer.best_route(x) == np.array(scorer.routes)[scorer.predict(x).argmax(-1)].tolist()


@pytest.mark.parametrize("width", [1, 7, 8, 9, 31, 77])
@pytest.mark.parametrize("embed_dim", [1, 8, 13, 16, 35])
def test_one_row_of_any_width(width, embed_dim):
    model, x, codes = fs.ContinuousTokenizer(width, embed_dim), normal(width), normal(embed_dim)
    np.testing.assert_allclose(model.encode(x), x @ model.encoder, atol=1e-5)
    np.testing.assert_allclose(model.decode(codes), codes @ model.decoder, atol=1e-5)


def test_metrics():
    tokenizer, router, scorer = map(trained, MODELS)
    x = DATA.embedding
    error = tokenizer.decode(tokenizer.encode(x)) - x
    mse = (error**2).mean()
    expected = {
        "mse": mse,
        "mae": abs(error).mean(),
        "snr_db": 10 * np.log10((x**2).mean() / mse),
        "rmse": mse**0.5,
    }
    assert vars(tokenizer.evaluate(x)) == pytest.approx(expected, rel=1e-4)

    mixed = fs.ExampleSet.concat([DATA, clustered(20, route="new"), clustered(5, route=None)])
    right = sum(np.array(router.predict(x)) == DATA.route)
    assert router.evaluate(mixed) == fs.RouterMetrics(right / 320, 320, 20, 5)
    mse = ((scorer.predict(x, DATA.route) - DATA.reward) ** 2).mean()
    expected = {
        "mse": mse,
        "r2": 1 - mse / DATA.reward.var(),
        "rows": 300,
        "unseen": 20,
        "skipped": 5,
    }
    assert vars(scorer.evaluate(mixed)) == pytest.approx(expected, abs=1e-5)


def test_a_scorer_without_routes_has_one_output():
    model = trained("scorer", clustered(route=None))
    assert model.predict(DATA).shape == (300,) and isinstance(model.predict(normal(12)), float)
    with pytest.raises(ValueError, match="no route"):
        model.best_route(DATA)


def test_training_again_adds_routes_and_keeps_the_old():
    model = trained("router")
    before = model.weights
    model.train(clustered(routes="Zb"), fs.TrainingConfig(learning_rate=0, num_epochs=1))
    assert model.routes == ["Z", "a", "b", "c"] and (model.weights[:, 1:] == before).all()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: trained("tokenizer").encode(normal(2, 5)), "5 values.* 12"),
        (lambda: trained("tokenizer").encode(normal(2, 2, 12)), "dimensions"),
        (lambda: trained("router").predict([[0] * 12, [np.nan] * 12]), "row 1"),
        (lambda: trained("router").predict_proba([np.inf] + [0] * 11), "row 0"),
        (lambda: trained("router").evaluate(clustered(width=3)), "3 values.* 12"),
        (lambda: trained("router").evaluate(clustered(route=None)), "route"),
        (lambda: trained("scorer").predict(normal(12), "z"), '"z"'),
        (lambda: fs.Router().predict(normal(12)), "not been trained"),
        (lambda: fs.Router(features="attention"), "features"),
        (lambda: fs.ContinuousTokenizer(0, 1), "input_dim"),
        (lambda: fs.ContinuousTokenizer(10**6, 10**6), "limit"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("is_trained", [False, True])
def test_copies_continue_identically_and_independently(name, is_trained, tmp_path):
    model = trained(name) if is_trained else MODELS[name](seed=5)
    model.save(tmp_path / "model")
    copies = [fs.load(tmp_path / "model"), pickle.loads(pickle.dumps(model)), copy.deepcopy(model)]
    history = model.train(DATA, SHORT)
    for other in copies:
        assert type(other) is type(model) and other.train(DATA, SHORT) == history
        assert bits_of(other) == bits_of(model)


def test_files_open_elsewhere(tmp_path):
    model = trained("tokenizer")
    model.save(tmp_path / "model")
    assert (safetensors.numpy.load_file(tmp_path / "model")["decoder"] == model.decoder).all()
    model.export_kizzasi(tmp_path / "original")
    assert bits_of(fs.load(tmp_path / "original")) == bits_of(model)


@pytest.mark.parametrize("name", MODELS)
def test_no_damage_goes_unnoticed(name, tmp_path):
    path, model = tmp_path / "model", trained(name)
    model.save(path)
    whole = path.read_bytes()
    flips = (whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :] for at in range(len(whole)))
    for damaged in (*flips, *(whole[:end] for end in range(0, len(whole), 7))):
        path.write_bytes(damaged)
        with pytest.raises(ValueError, match="model"):
            fs.load(path)


def test_the_originals_lengths_are_not_trusted(tmp_path):
    path = tmp_path / "original"
    trained("tokenizer").export_kizzasi(path)
    whole = path.read_bytes()
    start = whole.index(b"encoder")
    huge = [
        whole[:at] + b"\xff" * 4 + whole[at + 4 :]
        for at in (0, start - 4, start + 7, start + 11, start + 19)
    ]
    for damaged in (*huge, *(whole[:end] for end in range(len(whole)))):
        path.write_bytes(damaged)
        with pytest.raises(ValueError, match="original"):
            fs.load(path)


def test_a_seed_gives_the_weights_that_stored_checkpoints_began_from():
    model = fs.ContinuousTokenizer(100, 50, seed=7)
    assert model.encoder[0, :2].tolist() == [-0.07087057828903198, -0.007584161125123501]
    assert model.decoder[-1, -1].item() == 0.07947573065757751
