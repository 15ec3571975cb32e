"""Notices vendors' labels that are on the nodes and are not lifted, which is easily overlooked."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from functools import lru_cache

from nfd_agent.aggregate.settings import Settings
from nfd_agent.api.derived_labels import Derived
from nfd_agent.api.resources import FEATURE_NAMESPACE

_DOMAINS = f"{FEATURE_NAMESPACE} amd.com habana.ai hailo.ai intel.com mellanox.com nvidia.com qualcomm.com xilinx.com"
_VENDOR = re.compile(rf"([^/]+\.)?({'|'.join(map(re.escape, _DOMAINS.split()))})/")
_MOST_NAMED = 5


@lru_cache(maxsize=4096)
def vendor_prefix(key: str) -> str:
    """Returns the namespace and the slash of a vendor's label. Empty for any other."""
    return found[0] if (found := _VENDOR.match(key)) else ""


def notes(on_nodes: Iterable[str], lifted: Iterable[str], settings: Settings) -> Iterator[str]:
    """`on_nodes` are the prefixes that `vendor_prefix` found, and `lifted` the keys on the ManagedCluster."""
    used = [derived.subject if (derived := Derived.parse(key)) else key for key in lifted]
    used += [each.key for requirements in settings.combinations.values() for each in requirements]
    shares = settings.thresholds.shares
    missed = sorted(set(on_nodes) - set(map(vendor_prefix, used)) - {each for each in shares if not shares[each]})
    if named := missed[:_MOST_NAMED]:
        # The flag replaces its default, so it must repeat what is in force.
        kept = [f"{prefix}={float(share) or 'any'}" for prefix, share in shares.items() if prefix not in named]
        flag = "--labels-aggregate-prefix " + ",".join([*kept, *(f"{each}=any" for each in named)])
        yield f"the nodes have labels under {', '.join(named)} and none is lifted; to lift them, give {flag}"
