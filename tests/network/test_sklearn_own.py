"""scikit-learn's own tests and checks, with our classes in the place of its own."""

import warnings

import pytest
from sklearn import neural_network
from sklearn.utils.estimator_checks import check_estimator

import ferrostep.sklearn

from support import python

NAMES = ["MLPClassifier", "MLPRegressor"]


def test_its_installed_tests_pass(tmp_path):
    code = f"""
        import os, sys, pytest, sklearn.neural_network as theirs, ferrostep.sklearn as ours
        for name in {NAMES}:
            setattr(theirs, name, getattr(ours, name))
        options = ["-q", "-p", "no:cacheprovider", "-c", os.devnull, "--basetemp", sys.argv[1]]
        assert pytest.main([*options, "--pyargs", "sklearn.neural_network.tests.test_mlp"]) == 0
        from sklearn.neural_network.tests import test_mlp
        assert test_mlp.MLPRegressor is ours.MLPRegressor
    """
    assert int(python(code, tmp_path).rpartition(" passed")[0].split()[-1]) >= 50


@pytest.mark.parametrize("name", NAMES)
def test_estimator_checks_pass_wherever_they_do_for_its_own_class(name):
    def statuses(module):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            results = check_estimator(getattr(module, name)(max_iter=100), on_fail=None)
        failed = {
            one["check_name"]: one["exception"] for one in results if one["status"] == "failed"
        }
        return failed, len(results)

    (ours, count), (theirs, _) = statuses(ferrostep.sklearn), statuses(neural_network)
    assert count > 50 and {key: ours[key] for key in ours.keys() - theirs} == {}
