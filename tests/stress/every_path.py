"""A short tour of the unsafe code for valgrind, under which most tests are too slow."""

import gc
import itertools
import tempfile

import ml_dtypes
import numpy as np
import scipy.sparse

import ferrostep as fs
from ferrostep.sklearn import MLPRegressor

random = np.random.default_rng(0)
layouts = [np.copy, np.asfortranarray, lambda array: np.repeat(array, 2, 1)[::-1, ::2]]
dtypes = [np.float32, np.float64, np.float16, ml_dtypes.bfloat16]
for layout, dtype, moments, rows in itertools.product(
    layouts, dtypes, [None, "8bit"], [0, 1, 3, 700]
):
    param, grad = (layout(random.standard_normal((rows, 29)).astype(dtype)) for _ in range(2))
    fs.AdamW(param, moments=moments, amsgrad=rows == 3, max_grad_norm=1 if rows % 2 else None).step(
        grad
    )

data = fs.ExampleSet.from_arrays(
    random.random((700, 210), np.float32)[:, 3:], route=list("ab") * 350
)
with tempfile.TemporaryDirectory() as folder:
    data.write(f"{folder}/data.jsonl")
    assert fs.ExampleSet.read(folder) == data
    for model in (fs.ContinuousTokenizer(207, 9), fs.Router(hidden=(37, 3)), fs.Scorer()):
        model.train(data, fs.TrainingConfig(num_epochs=1, batch_size=300), validation=data)
wide = random.random((45, 37))
for x in (wide, np.asfortranarray(wide, np.float32), wide[:, :3], scipy.sparse.csr_array(wide)):
    model = MLPRegressor(hidden_layer_sizes=(131, 5), batch_size=21, dropout=0.1, max_iter=1)
    model.partial_fit(x, wide[:, :9]).predict(x[np.arange(90) % 45])
ids = np.arange(700)
extras = {"id": ids, "box": np.int16(ids[:, None] + [0] * 11), "text": [None, "é"] * 350}
parts = [
    fs.ExampleSet.from_arrays(data.embedding, tags=[["a"], []] * 350, extras=extras, storage=kind)
    for kind in ("memory", "disk", "shared")
]
joined = fs.ExampleSet.concat([parts[0][::-7], parts[1], parts[2][5:9]])
del parts
with tempfile.TemporaryDirectory() as folder:
    joined.write(f"{folder}/data.jsonl")
    assert fs.ExampleSet.read(folder, extras=list(extras), storage="disk") == joined
assert all((batch["box"][:, 3] == batch["id"]).all() for batch in joined.batches())
wide = fs.ExampleSet.from_arrays(random.random((11, 1541), np.float32))
assert all((batch.embedding == wide.embedding[batch.index]).all() for batch in wide.batches())
tokenizer = fs.ContinuousTokenizer(1541, 64)
assert np.isfinite(tokenizer.decode(tokenizer.encode(wide))).all()
fs.ContinuousTokenizer(207, 64).train(data, fs.TrainingConfig(num_epochs=1))
kept = [batch.embedding for batch in data.batches(shuffle=False, batch_size=9)] + [data.embedding]
del data
gc.collect()
assert (np.concatenate(kept[:-1]) == kept[-1]).all()
