"""Runs at each start of the bundle's Python, which was built for a glibc so old that it lacks `os.memfd_create`."""

import os

_CLOSE_ON_EXEC = 1


def _memfd_create(name: str, flags: int = _CLOSE_ON_EXEC) -> int:
    import ctypes

    descriptor: int = ctypes.CDLL(None, use_errno=True).memfd_create(os.fsencode(name), flags)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor


vars(os).setdefault("memfd_create", _memfd_create)
