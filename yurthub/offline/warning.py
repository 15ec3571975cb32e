"""The Warning header that marks an answer which did not come from the cloud."""

from __future__ import annotations

from kubewire import web

_TEXT = "the cloud cannot be reached, so this is the node's last answer from it, and may be out of date"
_SHOWN, _STALE = 299, 110


def offline_warning(request: web.BaseRequest) -> str:
    """client-go logs each warning of code 299 and ignores the others. kubectl shows it to a person, and only once."""
    for_a_person = request.headers.get("User-Agent", "").startswith("kubectl")
    return f'{_SHOWN if for_a_person else _STALE} - "{_TEXT}"'
