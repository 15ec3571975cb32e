"""Each target against its seeds, a fixed set of their mutations, and every input that once broke it."""

import pytest

from kubewire.api import selectors
from kubewire.codec import framing, protobuf
from nfd_agent.api import quantities
from tests.fuzz.findings import FINDINGS
from tests.fuzz.table import TARGETS
from tests.fuzz.target import as_bytes


def run_quickly(name):
    for data in TARGETS[name].quick_inputs():
        try:
            TARGETS[name].check(data)
        except Exception as error:
            error.add_note(f"the input: {data!r:.2000}")
            raise


@pytest.mark.parametrize("name", TARGETS)
def test_a_parser_agrees_with_its_oracle(name):
    run_quickly(name)


@pytest.mark.parametrize("finding", FINDINGS)
def test_what_once_broke_a_parser_does_not_again(finding):
    name, data = FINDINGS[finding]
    TARGETS[name].check(as_bytes(data))


FAULTS = {
    "label-selector": (selectors, "is_label_value", lambda _: True),
    "json-frames": (framing.Framer, "_check", lambda _, size: size),
    "endpointslices-to-json": (protobuf, "text", lambda value: value.decode()),
    "quantity": (quantities, "_DECIMAL", quantities._DECIMAL | {"m": -2}),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_planted_fault_is_caught(name, monkeypatch):
    monkeypatch.setattr(*FAULTS[name])
    with pytest.raises((AssertionError, UnicodeDecodeError)):
        run_quickly(name)
