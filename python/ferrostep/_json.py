"""Results as JSON text."""

import json
from typing import Any


def result_to_json(result: Any) -> str:
    """JSON has no infinity; like serde, we write null."""
    text = json.dumps(result)
    if "NaN" in text or "Infinity" in text:
        return json.dumps(json.loads(text, parse_constant=lambda _: None))
    return text
