"""Records and a checkpoint that the published crates wrote."""

import json
from pathlib import Path

import pytest
import record_cases

import ferrostep as fs
from ferrostep.parity import recordings

RECORDED = Path(__file__).with_name("recorded")
HEADER, *CASES = map(json.loads, (RECORDED / "records.jsonl").read_bytes().splitlines())


def test_defaults_and_presets():
    record_cases.assert_same_presets(HEADER["presets"])


@pytest.mark.parametrize("kind", record_cases.BUILDERS)
def test_the_same_calls_give_the_same_bytes(kind):
    cases = [case for case in CASES if case["kind"] == kind]
    assert cases
    for case in cases:
        record_cases.assert_same_record(**case)


def test_we_open_the_checkpoint_of_the_original():
    model, original = fs.load(RECORDED / "trained.kizzasi"), recordings.load("tokenizer")[1]
    assert model.encoder.tobytes() == original["encoder"].tobytes()
    assert model.decoder.tobytes() == original["decoder"].tobytes()


def metadata_and_tensors(path):
    content = path.read_bytes()
    end = 4 + int.from_bytes(content[:4], "little")
    return json.loads(content[4:end]), content[end:]


def test_our_export_has_the_layout_of_the_original(tmp_path):
    fs.load(RECORDED / "trained.kizzasi").export_kizzasi(tmp_path / "ours")
    ours, our_tensors = metadata_and_tensors(tmp_path / "ours")
    theirs, their_tensors = metadata_and_tensors(RECORDED / "trained.kizzasi")
    assert ours.keys() == theirs.keys()
    for key in ("version", "model_type", "input_dim", "embed_dim", "custom"):
        assert ours[key] == theirs[key]
    # The two tensors take equal room, and the original writes them in either order.
    half = len(our_tensors) // 2
    assert their_tensors in (our_tensors, our_tensors[half:] + our_tensors[:half])
