"""Text output that the library and the command line share."""

import json


def format_json(value: object, indent: int | None = None) -> str:
    """Return strict JSON: arrays are lists, paths are strings, and NaN and infinity are null."""
    text = json.dumps(value, default=lambda v: v.tolist() if hasattr(v, "tolist") else str(v))
    return json.dumps(json.loads(text, parse_constant=lambda _: None), indent=indent)
