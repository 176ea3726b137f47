"""Every example in the manual runs, and every public name has help."""

import importlib
import inspect
import re
import shlex
import shutil
import socket
import sys
import types

import numpy as np
import pytest

import ferrostep as fs
from ferrostep.cli import main

from support import ROOT, python

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(
    r"^```(python|sh)\n(.*?)^```\n(?:\n```\n(\w+Error): )?", re.DOTALL | re.MULTILINE
)
# These set the project up or reach AWS. Other tests and CI itself cover what they can.
NOT_RUN = re.compile(r"^(make|pip|docker) |job submit|--sagemaker")


class LetterCounts:
    """Stands in for the embedding model, since tests download nothing."""

    def __init__(self, name):
        pass

    def encode(self, text):
        if isinstance(text, str):
            return np.float32([text.count(letter) for letter in "aeiou"])
        return np.array(list(map(self.encode, text)))


def run_command(line):
    program, *arguments = shlex.split(line, comments=True)
    if program == "ferrostep":
        assert main(arguments) == 0
    else:
        assert program == "torchrun"
        with socket.create_server(("127.0.0.1", 0)) as listener:
            local = ["--master-addr=127.0.0.1", f"--master-port={listener.getsockname()[1]}"]
        python(
            "from torch.distributed.run import main; main()",
            *local,
            *arguments,
            GLOO_SOCKET_IFNAME="lo",
        )


@pytest.mark.parametrize(
    "page", [page for page in PAGES if BLOCK.search(page.read_text())], ids=lambda page: page.name
)
def test_examples_run(page, tmp_path, monkeypatch):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    (tmp_path / "questions.csv").write_text("text,category\n" + "a card,card\nmy fee,fee\n" * 10)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(
        sys.modules,
        "sentence_transformers",
        types.SimpleNamespace(SentenceTransformer=LetterCounts),
    )
    names = {}
    for language, code, shown_error in BLOCK.findall(page.read_text()):
        if language == "sh":
            for line in code.replace("\\\n", "").splitlines():
                if not NOT_RUN.search(line):
                    run_command(line)
        elif shown_error:
            with pytest.raises(eval(shown_error)):
                exec(code, names)
        else:
            exec(code, names)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\(([^):#]+)#?([^):]*)\)", page.read_text()):
        headings = re.findall(r"^#+ (.*)", (page.parent / target).read_text(), re.MULTILINE)
        assert not anchor or anchor in [heading.lower().replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("module", ["", ".torch", ".sklearn", ".reference", ".parity", ".jobs"])
def test_public_names_have_help(module):
    module = importlib.import_module(fs.__name__ + module)
    missing = []
    for name in module.__all__:
        value = getattr(module, name)
        members = (
            inspect.getmembers(
                value, lambda member: inspect.isroutine(member) or inspect.isdatadescriptor(member)
            )
            if inspect.isclass(value)
            else []
        )
        own = [
            (f"{name}.{key}", member)
            for key, member in members
            if not key.startswith("_")
            and any(
                key in vars(base)
                for base in value.__mro__
                if base.__module__.startswith("ferrostep")
            )
        ]
        missing += [label for label, member in [(name, value), *own] if not inspect.getdoc(member)]
    assert missing == []
