"""Golden files of what users and other releases depend on. YURTHUB_UPDATE_GOLDEN=1 writes them again."""

import os
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

FOLDER = Path(__file__).parent.parent / "public" / "golden"


def assert_golden(name, lines):
    path, text = FOLDER / f"{name}.txt", "\n".join(lines) + "\n"
    if os.environ.get("YURTHUB_UPDATE_GOLDEN"):
        path.write_text(text)
    assert text == path.read_text(), f"{path.name} is public; if the change is meant, run with YURTHUB_UPDATE_GOLDEN=1"


def json_fields(value, path=""):
    """The path and type of each field, without the values."""
    if isinstance(value, dict) and value:
        return sorted(line for name, each in value.items() for line in json_fields(each, f"{path}.{name}"))
    if isinstance(value, list) and value and isinstance(value[0], dict):
        return json_fields(value[0], f"{path}[]")
    return [f"{path}: {'number' if type(value) in (int, float) else type(value).__name__}"]


def metric_families(text):
    """The name, type, help and label names of each of the product's own metrics."""
    lines = []
    for each in text_string_to_metric_families(text):
        labels = ",".join(sorted({name for sample in each.samples for name in sample.labels}))
        lines.append(f"{each.name} {each.type} {{{labels}}} {each.documentation}")
    return sorted(line for line in lines if not line.startswith("process_"))
