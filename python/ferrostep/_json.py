"""Results as JSON text."""

import json
from typing import Any


def result_to_json(result: Any) -> str:
    """JSON has no infinity; like serde, we write null."""
    return json.dumps(json.loads(json.dumps(result), parse_constant=lambda _: None))
