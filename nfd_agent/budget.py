"""Bounds the work that a rule can cause.

It counts steps, not time, so a rule passes or fails alike on every machine.
"""

from __future__ import annotations


class Budget:
    """Counts the steps that one rule has used, up to a limit."""

    def __init__(self, steps: int) -> None:
        self._steps = steps
        self.spent = 0

    def spend(self, steps: int = 1) -> None:
        """Takes steps for work that is about to be done. Raises ValueError if too few are left."""
        if self.spent + steps > self._steps:
            self.spent = self._steps
            raise ValueError(f"it needs more than the limit of {self._steps} steps")
        self.spent += steps
