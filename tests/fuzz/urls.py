"""What a client writes in a request: paths, options, selectors, tokens and the Accept header."""

import base64
import json
import math
import re
from decimal import Decimal
from urllib.parse import parse_qsl, quote, unquote

from kubewire.api import durations, negotiation, options, selectors
from kubewire.api.negotiation import Encoding
from kubewire.api.paging import Continuation
from kubewire.api.request_info import parse_request
from kubewire.api.resources import Resource
from kubewire.codec.encoding import encode_status
from kubewire.errors import ApiError
from tests.fuzz.target import Target, outcome, text_of

_NAME = r"[A-Za-z0-9]([-A-Za-z0-9_.]*[A-Za-z0-9])?"
_HOST = r"[a-z0-9]([-a-z0-9]*[a-z0-9])?"


def _is_name(text):
    return len(text) <= 63 and re.fullmatch(_NAME, text)


def _is_key(text):
    *prefix, name = text.split("/", 1)
    return _is_name(name) and all(
        len(each) <= 253 and all(re.fullmatch(_HOST, part) for part in each.split(".")) for each in prefix
    )


def _reference_requirement(tokens):
    match tokens:
        case ["!", key]:
            found = (key, "absent", set(), 0)
        case [key]:
            found = (key, "exists", set(), 0)
        case [key, "=" | "==" | "!=" as operator, *value] if len(value) < 2:
            found = (key, "notin" if operator == "!=" else "in", {"".join(value)}, 0)
        case [key, "<" | ">" as operator, value] if re.fullmatch("[0-9]{1,63}", value) and int(value) < 2**63:
            found = (key, operator, set(), int(value))
        case [key, "in" | "notin" as operator, "(", *values, ")"]:
            found = (key, operator, {each.strip(" ") for each in " ".join(values).split(",")}, 0)
        case _:
            raise ValueError(tokens)
    if not _is_key(found[0]) or not all(_is_name(each) for each in found[2] if each):
        raise ValueError(tokens)
    return found


def _reference_labels(text):
    """By tokens, where the product uses one regular expression."""
    clauses, inside = [[]], False
    for token in re.findall(r"==|!=|[=!(),<>]|[^ \t\r\n=!(),<>]+", text):
        inside = token == "(" or (inside and token != ")")
        if token == "," and not inside:
            clauses.append([])
        else:
            clauses[-1].append(token)
    return [] if clauses == [[]] else [_reference_requirement(each) for each in clauses]


def label_selector(data):
    parsed = outcome(selectors.parse_labels, text_of(data))
    plain = None if parsed is None else [(each.key, each.operator, each.values, each.bound) for each in parsed]
    assert plain == outcome(_reference_labels, text_of(data))


def field_selector(data):
    for each in outcome(selectors.parse_fields, text_of(data)) or ():
        escaped = re.sub(r"([\\,=])", r"\\\1", each.value)
        assert selectors.parse_fields(f"f{'==' if each.equal else '!='}{escaped}") == (
            selectors.FieldRequirement("f", each.value, each.equal),
        )
        assert "=" not in each.field
        assert each.field in text_of(data)


def integer(data):
    text = text_of(data)
    number = Decimal(text) if re.fullmatch("[+-]?[0-9]+", text) else math.inf
    assert selectors.parse_int64(text) == (number if -(2**63) <= number < 2**63 else None)


def request(data):
    target = text_of(data)
    parsed = parse_request("GET", target)
    assert parsed.verb in ("get", "list", "watch")
    if not parsed.plain:
        return
    readable = [each for each in target.partition("?")[2].split("&") if not re.search(";|%(?![0-9a-fA-F]{2})", each)]
    pairs = parse_qsl("&".join(readable), keep_blank_values=True)
    assert parsed.query == dict(reversed(pairs))
    if parsed.resource:  # what it is authorized as must be what its path names
        start = parsed.resource.discovery_path + "/watch" * parsed.legacy_watch
        if parsed.namespace and (parsed.resource.name, parsed.name) != ("namespaces", parsed.namespace):
            start += f"/namespaces/{parsed.namespace}"
        path = "/".join(filter(None, [start, parsed.resource.name, parsed.name, parsed.subresource]))
        assert (
            (unquote(parsed.path) + "/").startswith(path + "/")
            or "/namespaces/namespaces" in unquote(parsed.path)
            or (parsed.resource.name == "namespaces")
        )


def list_options(data):
    asked = parse_request("GET", f"/api/v1/services?{text_of(data)}")
    try:
        parsed = options.parse_options(asked)
    except ApiError as error:
        refusal = error
    else:
        assert 0 <= parsed.limit < 2**63
        assert 0 <= (parsed.version or 0) < 2**63
        assert not (parsed.exact and not parsed.version)
        respelt = "&".join(f"{quote(name, safe='')}={quote(value)}" for name, value in reversed(asked.query.items()))
        assert options.parse_options(parse_request("GET", f"/api/v1/services?{respelt}")) == parsed
        return
    assert json.loads(b"".join(encode_status(refusal, Encoding.JSON)))["code"] in (400, 422)
    assert encode_status(refusal, Encoding.PROTOBUF)


def accept(data):
    text = text_of(data)
    ranges = [(each.encoding, each.parameters) for each in negotiation.clauses(text)]
    assert len(ranges) == text.count(",") + 1
    for offered in (True, False):
        choice = negotiation.negotiate(text, protobuf=offered)
        usable = [each for each, more in ranges if each and not more and (offered or each is Encoding.JSON)]
        assert choice.encoding is (usable[0] if usable else None)
        assert not choice.encoding or not text or choice.encoding.value in text or "/*" in text
    # What the client likes least changes nothing that it has already been given.
    if text and (best := negotiation.negotiate(text, protobuf=True)).encoding:
        assert negotiation.negotiate(f"{text},*/*;q=0", protobuf=True) == best


def continue_token(data):
    for text in (text_of(data), base64.urlsafe_b64encode(data).decode().rstrip("=")):
        if parsed := outcome(Continuation.decode, text):
            assert Continuation.decode(parsed.encode()) == parsed
            assert not {".", ".."} & set(parsed.start.split("/"))


def duration(data):
    text = text_of(data)
    if (seconds := outcome(durations.parse_duration, text)) is not None and text != "0":
        nanoseconds = {"ns": 1, "ms": 10**6, "s": 10**9, "m": 60 * 10**9, "h": 3600 * 10**9}
        nanoseconds |= dict.fromkeys(["us", "\u00b5s", "\u03bcs"], 1000)
        exact = sum(Decimal(count) * nanoseconds[unit] for count, unit in re.findall("([0-9.]+)([^0-9.]+)", text))
        assert math.isclose(seconds * 1e9, exact)
        assert exact < 2**63 * 1.000001


def resource_name(data):
    if parsed := outcome(Resource.parse, text_of(data)):
        assert str(parsed) == text_of(data)
        assert quote(parsed.path) == parsed.path
        assert "/." not in parsed.path


_TOKEN = {"v": "meta.k8s.io/v1", "rv": 7, "start": "/ns/name\0"}
TARGETS = {
    "label-selector": Target(
        label_selector,
        lambda: ["a=b,c!=d", "example.com/zone in (a, b,),!x", "n>5, n<070", "in notin (in)", "a==,b"],
        "in notin ( ) , = == != ! < > / . -",
    ),
    "field-selector": Target(
        field_selector, lambda: ["metadata.name=a,spec.type!=b", r"a==b\,c\=\\", ",a=,"], r"= == != , \\ \, \="
    ),
    "integer": Target(integer, lambda: ["0", "-12", "+007", str(2**63 - 1), str(-(2**63))], "+ - 0 9 _"),
    "request": Target(
        request,
        lambda: [
            "/api/v1/namespaces/a/pods/b/log?follow=1",
            "/apis/g.io/v1/watch/namespaces/a/things?x=%41+b&x=2&y",
            "/api/v1/namespaces/a/status",
            "/api/v1/services?watch=true",
            "/version",
        ],
        "/ /watch /namespaces /.. %2f ? & = ; % /status /api /apis",
    ),
    "list-options": Target(
        list_options,
        lambda: [
            "limit=500&resourceVersion=7&resourceVersionMatch=Exact&timeout=1m",
            "watch=1&sendInitialEvents=true&resourceVersionMatch=NotOlderThan&allowWatchBookmarks=1&timeoutSeconds=9",
            f"limit=1&continue={Continuation(7, 'a/b').encode()}",
            "labelSelector=a+in+(b)&fieldSelector=metadata.name%3Da&resourceVersion=0",
        ],
        "& = &watch=1 &limit= &continue= &resourceVersion= 0 - %ff",
    ),
    "accept": Target(
        accept,
        lambda: [
            negotiation.EITHER,
            "application/json;as=Table;g=meta.k8s.io;v=v1, */*;q=0.8",
            "application/*;charset=x",
        ],
        ", ; ;q= 0. */* application/json ;stream=watch",
    ),
    "continue-token": Target(continue_token, lambda: [_TOKEN, Continuation(-1, "a").encode()], "/ .. . //"),
    "duration": Target(duration, lambda: ["1m30s", "0", ".5h", "2562047h47m16.8s", "1.\u00b5s"], "ns us ms s m h . 0"),
    "resource-name": Target(resource_name, lambda: ["/v1/services", "discovery.k8s.io/v1/endpointslices"], "/ . -"),
}
