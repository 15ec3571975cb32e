"""Reads TokenReviews and access reviews in protobuf or JSON, and writes their replies. Pure: no I/O.

A question has one digest, whatever its encoding or spelling. Only that and the reply's `status` are stored: a reply
is put together from the new request's own `spec`, which is where a TokenReview has its token.
"""

from __future__ import annotations

import hashlib
from dataclasses import dataclass, field
from typing import Any

import msgspec

from kubewire.api.negotiation import Encoding
from kubewire.api.resources import Resource
from kubewire.codec import protobuf
from kubewire.codec.decoding import open_envelope
from kubewire.codec.encoding import MAGIC
from kubewire.codec.objects import decode_json
from kubewire.errors import WireError
from yurthub.diskcache.tokens import CREDENTIAL_ID, POD_UID

Json = dict[str, Any]

TOKEN_REVIEWS = Resource("authentication.k8s.io", "v1", "tokenreviews")
KINDS = {
    TOKEN_REVIEWS: "TokenReview",
    Resource("authorization.k8s.io", "v1", "subjectaccessreviews"): "SubjectAccessReview",
    Resource("authorization.k8s.io", "v1", "localsubjectaccessreviews"): "LocalSubjectAccessReview",
    Resource("authorization.k8s.io", "v1", "selfsubjectaccessreviews"): "SelfSubjectAccessReview",
}
_DEEPEST = 8


class _Identity(msgspec.Struct):
    """The fields that the hub reads of a review's spec, or of the user in a TokenReview's status."""

    token: str = ""
    audiences: list[str] = []
    user: str = ""
    username: str = ""
    groups: list[str] = []
    extra: dict[str, list[str]] = {}


class _Review(msgspec.Struct):
    spec: Json | None = None
    status: Json | None = None


@dataclass(frozen=True, slots=True)
class Answer:
    """A review's status, and whom it is about."""

    status: Json
    granted: bool
    subject: str
    """The user's name. It is empty for a token that was not accepted, and in a review of the caller itself."""
    pod: str
    """The UID of the pod to which that user's token is bound."""


@dataclass(frozen=True, slots=True)
class Question:
    """The spec of one review."""

    resource: Resource
    spec: Json = field(repr=False)
    unknown: bytes = field(default=b"", repr=False)
    """The whole spec as protobuf, if it has a field that `schema` lacks: that field may change the answer."""

    @classmethod
    def parse(cls, resource: Resource, body: bytes, encoding: Encoding) -> Question:
        """Raises WireError."""
        if encoding is Encoding.JSON:
            question = cls(resource, _without_zeros(decode_json(body, _Review).spec or {}))
        else:
            parsed = protobuf.parse(_message(resource), open_envelope(body).raw)
            spec = _from_protobuf(protobuf.converter(_message(resource))(parsed).get("spec", {}))
            question = cls(resource, spec, _if_not_all_known(parsed.spec))
        _identity(question.spec)
        if "\ufffd".encode() in msgspec.json.encode(question.spec):
            raise WireError("the review is not UTF-8, so two different ones could look the same")
        return question

    @classmethod
    def about_token(cls, token: str, audiences: list[str]) -> Question:
        return cls(TOKEN_REVIEWS, _without_zeros({"token": token, "audiences": audiences}))

    @property
    def token(self) -> str:
        return _identity(self.spec).token if self.resource == TOKEN_REVIEWS else ""

    @property
    def audiences(self) -> list[str]:
        return sorted(_identity(self.spec).audiences)

    @property
    def digest(self) -> str:
        """Identifies the question. It leaves out the ID of the user's token, which changes at each rotation."""
        who = _identity(self.spec)
        extra = {name: values for name, values in who.extra.items() if name != CREDENTIAL_ID}
        spec = self.spec | {"audiences": self.audiences, "groups": sorted(who.groups), "extra": extra}
        return hashlib.sha256(msgspec.json.encode([spec, self.unknown], order="sorted")).hexdigest()

    def answer_in(self, reply: bytes, encoding: Encoding) -> Answer:
        """Reads the cloud's reply to this question. Raises WireError."""
        message = _message(self.resource)
        if encoding is Encoding.JSON:
            status = _without_zeros(decode_json(reply, _Review).status or {})
        else:
            parsed = protobuf.converter(message)(protobuf.parse(message, open_envelope(reply).raw))
            status = _without_zeros(_from_protobuf(parsed.get("status", {})))
        if self.resource == TOKEN_REVIEWS:
            who, granted, status = _identity(status.get("user", {})), status.get("authenticated"), {"user": {}} | status
        else:
            who, granted, status = _identity(self.spec), status.get("allowed"), {"allowed": False} | status
        return Answer(status, granted is True, who.username or who.user, next(iter(who.extra.get(POD_UID, ())), ""))

    def reply(self, status: Json, encoding: Encoding) -> bytes:
        """Returns the body that the apiserver would answer with. Raises WireError."""
        kind = {"kind": KINDS[self.resource], "apiVersion": self.resource.api_version}
        review = {"spec": self.spec, "status": status}
        if encoding is Encoding.JSON:
            return msgspec.json.encode(kind | {"metadata": {}} | review) + b"\n"
        try:
            raw = protobuf.serialize(_message(self.resource), _for_protobuf(review))
        except (AttributeError, KeyError, TypeError, ValueError, OverflowError):
            raise WireError("the review has a value of the wrong type") from None
        return MAGIC + protobuf.serialize("Envelope", {"typeMeta": kind, "raw": raw})


def _message(resource: Resource) -> str:
    return KINDS[resource].removeprefix("Local")


def _identity(fields: object) -> _Identity:
    try:
        return msgspec.convert(fields, _Identity)
    except msgspec.ValidationError as error:
        raise WireError(f"unexpected review: {error}") from None


def _without_zeros(value: Any, depth: int = 0) -> Any:
    """Drops the fields that Go takes for absent. An empty object stays, since it is a pointer that is set."""
    if depth > _DEEPEST:
        raise WireError("the review is nested too deeply")
    if isinstance(value, list):
        return [_without_zeros(each, depth + 1) for each in value]
    if not isinstance(value, dict):
        return value
    return {
        name: each if name == "extra" else _without_zeros(each, depth + 1)
        for name, each in value.items()
        if each or (each == {} and name != "extra")
    }


def _if_not_all_known(spec: Any) -> bytes:
    """Returns a parsed spec's bytes, less the ID of the user's token, if it has an unknown field. It changes `spec`."""
    for pair in list(getattr(spec, "extra", ())):
        if pair.key == CREDENTIAL_ID.encode():
            spec.extra.remove(pair)
    whole = bytes(spec.SerializeToString())
    spec.DiscardUnknownFields()
    return whole if spec.ByteSize() != len(whole) else b""


def _from_protobuf(fields: Json) -> Json:
    """Turns each `extra` from protobuf's list of pairs into JSON's map."""
    found = {name: _from_protobuf(each) if isinstance(each, dict) else each for name, each in fields.items()}
    if "extra" in found:
        found["extra"] = {pair["key"]: pair["value"].get("items", []) for pair in fields["extra"]}
    return found


def _for_protobuf(fields: Json) -> Json:
    others = {name: each for name, each in fields.items() if name != "extra"}
    found: Json = {name: _for_protobuf(each) if isinstance(each, dict) else each for name, each in others.items()}
    if "extra" in fields:
        found["extra"] = [{"key": key, "value": {"items": values}} for key, values in sorted(fields["extra"].items())]
    return found
