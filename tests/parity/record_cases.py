"""Seeded records with awkward values, and what ferrostep must make of the originals' replies."""

import numpy as np
from originals_client import from_bits, to_bits

import ferrostep as fs

F32_MAX = float(np.finfo(np.float32).max)
# Its shortest text, 7.038531e-26, gives another f32 if it is rounded to f64 on the way.
DOUBLE_ROUNDING = 7.038530691851209e-26
# Around each change of notation, and the ends of the range.
AWKWARD = [0.0, 0.1, 1 / 3, 1.0, 1e-45, 1.1754944e-38, DOUBLE_ROUNDING, 1e-7, 1e-6, 1e-5, 9.9e-5]
AWKWARD += [0.99999994, 1.5777777777770001, 2.0**24, 1e12, 1e13, 1e15, 1e16, 1e21, F32_MAX]
CHARACTERS = list('az /"\\\0\b\t\n\f\r\x1f\x7f\x80éß\u0301\u2028\u2029\ufeff\uffff中שׁ🦀\U0010ffff')
COUNTS = [1, 2, 32, 1000, 2**32, 2**53 + 1, 2**63, 2**64 - 1]


class Draw:
    def __init__(self, seed):
        self.random = np.random.default_rng(seed)

    def one_of(self, choices):
        return choices[self.random.integers(len(choices))]

    def number(self, dtype, most=F32_MAX):
        """From 0 to `most`: an awkward value, an everyday one, or any bit pattern."""
        unsigned = np.dtype(f"u{np.dtype(dtype).itemsize}")
        pattern = self.random.integers(dtype(most).view(unsigned), dtype=unsigned).view(dtype)
        awkward = self.one_of([value for value in AWKWARD if value <= most])
        return float(dtype(self.one_of([awkward, self.random.random(), pattern])))

    def signed(self):
        return self.one_of([-1.0, 1.0]) * self.number(np.float32)

    def vector(self, shortest=0):
        return [self.signed() for _ in range(self.random.integers(shortest, 7))]

    def text(self):
        return "".join(self.one_of(CHARACTERS) for _ in range(self.random.integers(6)))

    def example(self):
        makers = {
            "activations": self.vector,
            "attention": self.vector,
            "reward": self.signed,
            "route": self.text,
            "context": self.text,
            "weight": lambda: self.number(np.float32),
            "tag": self.text,
        }
        names = [self.one_of(list(makers)) for _ in range(self.random.integers(10))]
        return {
            "embedding": self.vector(shortest=1),
            "quality": self.number(np.float32, 1.0),
            "calls": [{name: makers[name]()} for name in names],
        }

    def training_config(self):
        below_one = np.nextafter(1.0, 0.0)
        return {
            **{name: self.number(np.float64) for name in ("learning_rate", "weight_decay", "eps")},
            **{name: self.number(np.float64, below_one) for name in ("beta1", "beta2")},
            **{name: self.one_of(COUNTS) for name in ("num_epochs", "batch_size")},
        }

    def batch_config(self):
        return {
            **{name: self.one_of(COUNTS) for name in ("batch_size", "epochs")},
            **{name: self.one_of([False, True]) for name in ("shuffle", "drop_last")},
            "early_stopping_patience": self.one_of([None, None, 0, *COUNTS]),
            "min_quality_improvement": self.number(np.float32),
        }


def _example(embedding, quality, calls):
    example = fs.TrainingExample(embedding, quality)
    for call in calls:
        ((name, value),) = call.items()
        example = getattr(example, f"with_{name}")(value)
    return example


BUILDERS = {
    "example": _example,
    "training_config": fs.TrainingConfig,
    "batch_config": fs.BatchConfig,
}


def generate(kind, count, seed):
    draw = Draw(seed)
    return [getattr(draw, kind)() for _ in range(count)]


def assert_same_record(kind, arguments, reply):
    ours = BUILDERS[kind](**arguments)
    assert ours.to_json() == reply["json"]
    # Older serde_json writes 1e+38 as 1e38. No generated string holds an "e".
    for text in (reply["json"], reply["json"].replace("e+", "e")):
        read = type(ours).from_json(text)
        assert read == ours
        assert read.to_json() == reply["json"]
    if kind == "example":
        for name in ("activations", "attention", "reward"):
            value = np.float32(getattr(ours, f"get_{name}")())
            assert to_bits(value) == reply[name], (name, value, from_bits(reply[name]))


def assert_same_presets(presets):
    hints = ("Tiny", "Small", "Medium", "Large", "Massive")
    ours = {
        "TrainingConfig": fs.TrainingConfig(),
        "BatchConfig": fs.BatchConfig(),
        "single_pass": fs.BatchConfig.single_pass(),
        **{hint: fs.BatchConfig.for_data_size(hint) for hint in hints},
    }
    assert {name: config.to_json() for name, config in ours.items()} == presets
    assert {name: type(ours[name]).from_json(text) for name, text in presets.items()} == ours
