"""Authorizes an informer's next watch by opening it at the apiserver, which costs about half of an access review.

These renewals are most of the decisions that an idle node needs. Any answer but a yes is left to a review.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any
from urllib.parse import urlencode

from kubewire.api.resources import Resource
from kubewire.client.rest import RestClient
from kubewire.errors import ApiError
from kubewire.reflector.listwatch import NEVER_REACHED
from kubewire.reflector.metadata import collection_path

SHORTEST_WATCH = 240.0
"""client-go's informers watch for five to ten minutes at a time."""


async def may_watch(caller: RestClient, attributes: Mapping[str, Any], seconds: float) -> bool:
    """Whether the apiserver accepts a watch that has these resource attributes. Raises LinkError or WireError."""
    selectors = {
        each: attributes[each]["rawSelector"] for each in ("fieldSelector", "labelSelector") if each in attributes
    }
    if attributes.get("name") and "fieldSelector" not in selectors:
        return False  # the name was in the path
    resource = Resource(attributes["group"], attributes["version"], attributes["resource"])
    query = urlencode({"watch": 1, "resourceVersion": NEVER_REACHED, "timeoutSeconds": 1} | selectors)
    try:
        async with caller.within(seconds):
            (await caller.get(f"{collection_path(resource, attributes.get('namespace', ''))}?{query}")).close()
    except ApiError:
        return False
    return True
