"""JSON that every parser reads."""

import json
from typing import Any


def strict_json(value: Any) -> str:
    """One line of JSON, with null for each number that is not finite."""
    lenient = json.dumps(value, default=lambda v: v.tolist() if hasattr(v, "tolist") else str(v))
    return json.dumps(json.loads(lenient, parse_constant=lambda _: None))
