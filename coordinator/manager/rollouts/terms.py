"""What a Pool asks of the rollouts that reach it: a wave, a window and a release. No I/O."""

from __future__ import annotations

import re
from dataclasses import dataclass

from coordinator.manager.rollouts.windows import Window
from kubewire.client.rest import Object

WAVE = "yurthub.io/wave"
RETRY = "yurthub.io/retry-rollout"
"""An annotation of a DaemonSet or a Pool. A new value lifts a stop."""
CANARY, LAST = 0, 1000
_NAMED = {"canary": CANARY, "hold": None}


@dataclass(frozen=True, slots=True)
class Terms:
    """A Pool's label, annotation and spec, as far as rollouts read them."""

    wave: int | None = LAST
    """None if the site is left out."""
    window: Window | None = None
    problem: str = ""
    """What is wrong with the label or the window. No node of the site is changed meanwhile."""
    release: str = ""
    retry: str = ""

    @classmethod
    def of(cls, pool: Object) -> Terms:
        metadata, spec = pool["metadata"], pool.get("spec") or {}
        label, window, problem = (metadata.get("labels") or {}).get(WAVE), None, ""
        try:
            window = Window.of(spec["window"]) if spec.get("window") else None
        except ValueError as error:
            problem = f"spec.window: {error}"
        if label is None or label in _NAMED:
            wave = _NAMED.get(label or "", LAST)
        elif re.fullmatch(r"[1-9][0-9]{0,2}", label):
            wave = int(label)
        else:
            wave, problem = None, f"the label {WAVE} is {label!r}, and must be canary, hold or a number from 1 to 999"
        return cls(wave, window, problem, spec.get("release", ""), (metadata.get("annotations") or {}).get(RETRY, ""))


NO_TERMS = Terms()


def wave_in_words(wave: int) -> str:
    return {CANARY: "the canary wave", LAST: "the last wave"}.get(wave, f"wave {wave}")
