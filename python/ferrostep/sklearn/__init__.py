"""scikit-learn's neural networks, trained by ferrostep. Changing the import is the whole migration.

Needs the `sklearn` extra.
"""

from .._extras import require

require("sklearn", "sklearn")

from .estimators import MLPClassifier, MLPRegressor  # noqa: E402

__all__ = ["MLPClassifier", "MLPRegressor"]
