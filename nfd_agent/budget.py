"""A bound on the work that a rule can cause. It counts steps, so a rule passes or fails alike on every machine."""

from __future__ import annotations


class Budget:
    def __init__(self, steps: int) -> None:
        self._steps = steps
        self.spent = 0

    def spend(self, steps: int = 1) -> None:
        """Call it before the work. Raises ValueError once the budget is used up."""
        if self.spent + steps > self._steps:
            self.spent = self._steps
            raise ValueError(f"it needs more than the limit of {self._steps} steps")
        self.spent += steps
