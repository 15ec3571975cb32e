"""`yurthub doctor`: looks at the node from outside the hub, so it works when the hub does not. It changes nothing.

A check is a function that takes the `Node` and yields findings. To add one, put it in `command.CHECKS`. What
several checks need, the `Node` finds out once; where it cannot, it raises `CannotTell` and the check is skipped.
"""
