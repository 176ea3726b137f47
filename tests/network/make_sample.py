"""Writes a sample of the estimators' pickles into a new folder. Existing samples never change."""

import copy
import pickle
import sys
from pathlib import Path

import numpy as np

from ferrostep.sklearn import MLPRegressor

if __name__ == "__main__":
    folder, x = Path(sys.argv[1]), np.arange(24).reshape(8, 3) % 7 / 7
    folder.mkdir(parents=True)
    model = MLPRegressor(hidden_layer_sizes=5, dropout=0.2, weight_decay=0.1, random_state=0)
    model.partial_fit(x, x[:, 0])
    loss = copy.deepcopy(model).partial_fit(x, x[:, 0]).loss_
    (folder / "regressor.pickle").write_bytes(pickle.dumps((model, x, model.predict(x), loss)))
