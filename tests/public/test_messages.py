"""The wire protocols. Python's names for the messages are not on the wire, so they are not in the golden files."""

from msgspec import NODEFAULT, inspect

from coordinator.server.leases import local_etcd, member
from poolapi import pod_reports, protocol, site_leases
from poolapi.deltastream import protocol as stream
from poolapi.stream import News
from tests.support.golden import assert_golden
from yurthub.images import choice, neighbours, records

POOL_MESSAGES = {
    "GET /view": protocol.PoolView,
    "GET /status": protocol.PoolStatus,
    "PUT /member": protocol.MemberReport,
    "POST /lease": protocol.LeaseRequest,
    "POST /streams/news": News,
    "PUT /lease": protocol.Fence,
    "PUT /pods": pod_reports.PodReport,
    "GET /pods": pod_reports.PodReportUpdate,
    "POST /resources": protocol.WriteHeader,
    "GET /site-leases": site_leases.LeaseUpdate,
    "PUT /site-leases": site_leases.LeaseWrite,
    "POST /site-leases/greeting": member.Greeting,
    "POST /site-leases/members": member.Application,
    "POST /site-leases/members reply": local_etcd.Admission,
}


def described(kind, path):
    """One line for each field, in order, with its bounds and default."""
    if isinstance(kind, inspect.StructType):
        options = kind.cls.__struct_config__
        yield f"{path}: {'array' if kind.array_like else 'object'} tag={kind.tag} omit_defaults={options.omit_defaults}"
        for field in kind.fields:
            default = "" if field.default is NODEFAULT else f"={field.default!r}"
            yield from described(field.type, f"{path}.{field.encode_name}{'' if field.required else '?'}{default}")
    elif isinstance(kind, inspect.EnumType):
        yield f"{path}: one of {[each.value for each in kind.cls]}"
    elif isinstance(kind, inspect.UnionType):
        for each in kind.types:
            yield from described(each, path)
    else:
        parts = {each: getattr(kind, each) for each in kind.__struct_fields__}
        inner = {name: each for name, each in parts.items() if isinstance(each, inspect.Type)}
        bounds = {name: each for name, each in parts.items() if each is not None and name not in inner}
        yield f"{path}: {type(kind).__name__} {bounds or ''}".rstrip()
        for name, each in inner.items():
            yield from described(each, f"{path}<{name}>")


def test_the_pools_protocol():
    headers = (protocol.VERSIONS_HEADER, protocol.TIME_HEADER, protocol.EPOCH_HEADER, protocol.FINGERPRINT_HEADER)
    lines = [f"{protocol.PREFIX} versions {protocol.OLDEST}-{protocol.NEWEST}", *headers]
    lines += [line for route, each in POOL_MESSAGES.items() for line in described(inspect.type_info(each), route)]
    assert_golden("pool-protocol", lines)


def test_what_image_mirrors_say_to_each_other():
    messages = {
        "POST /offer": neighbours.Question,
        "POST /offer reply": choice.Offer,
        "POST /repository": records.Repository,
        "POST /use reply": neighbours.Use,
    }
    lines = [line for route, each in messages.items() for line in described(inspect.type_info(each), route)]
    assert_golden("image-peers", [neighbours.PREFIX, *lines])


def test_the_delta_stream():
    ends = {"hub": stream.FromHub, "gateway": stream.FromGateway}
    lines = [line for end, each in ends.items() for line in described(inspect.type_info(each), end)]
    assert_golden("delta-stream", [repr(stream.PREFACE), *lines])
