"""The examples in the docstrings run, and the main classes and methods have one."""

import doctest
import importlib
import inspect
import operator
import pkgutil

import pytest

import ferrostep as fs

MODULES = [
    importlib.import_module(found.name)
    for found in pkgutil.walk_packages(fs.__path__, "ferrostep.")
    if not found.name.endswith("__main__")
]
# The engine's classes name the package as their module, and are found there.
DOCTESTS = {
    test.name: test
    for module in [fs, *MODULES]
    for test in doctest.DocTestFinder().find(module)
    if test.examples
}
MAIN_NAMES = """
    AdamW AdamW.state_dict Batch BatchConfig Batches ContinuousTokenizer ExampleSet
    ExampleSet.batches ExampleSet.filter ExampleSet.from_arrays ExampleSet.from_arrow
    ExampleSet.from_outcomes ExampleSet.read ExampleSet.split Router Router.train Router.update
    Rows Schedule Scorer Scorer.cost_curve TrainingConfig TrainingExample load
    jobs.CreateTrainingJobRequest jobs.build_request jobs.run_local reference.check reference.step
    sklearn.MLPClassifier sklearn.MLPRegressor
    torch.Adam torch.AdamW torch.Backprop torch.Loader torch.SparseAdam
"""


@pytest.mark.parametrize("name", DOCTESTS)
def test_example_runs(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert doctest.DocTestRunner().run(DOCTESTS[name]).failed == 0


@pytest.mark.parametrize("name", MAIN_NAMES.split())
def test_main_name_has_an_example_that_is_run(name):
    text = inspect.getdoc(operator.attrgetter(name)(fs))
    assert text in [inspect.cleandoc(test.docstring) for test in DOCTESTS.values()]
