"""Reviews as kubelet and metrics proxies make them."""

import json

from kubewire.api.negotiation import Encoding
from kubewire.api.request_info import parse_request
from lab.api import JSON
from yurthub.diskcache.writes.review_questions import Question

TOKEN_REVIEWS = "/apis/authentication.k8s.io/v1/tokenreviews"
ACCESS_REVIEWS = "/apis/authorization.k8s.io/v1/subjectaccessreviews"
CREDENTIAL_ID = "authentication.kubernetes.io/credential-id"


def question(path, spec):
    return Question.parse(parse_request("POST", path).resource, json.dumps({"spec": spec}).encode(), Encoding.JSON)


async def review(api, path, spec, headers=None, media=JSON):
    """Returns the review's status, or the HTTP code if there is none."""
    asked = question(path, spec)
    body = {"spec": spec} if media == JSON else asked.reply({}, Encoding.PROTOBUF)
    reply = await api.call("POST", path, body, {"Content-Type": media, "Accept": media} | (headers or {}))
    if reply.status != 201:
        return reply.status
    assert reply.headers["Content-Type"] == media
    assert Question.parse(asked.resource, reply.body, Encoding(media)).token == asked.token
    return asked.answer_in(reply.body, Encoding(media)).status


def may_scrape(user, path="/metrics"):
    """The SubjectAccessReview that follows a TokenReview which gave this user."""
    who = {"user": user["username"], "uid": user["uid"], "groups": user["groups"], "extra": user.get("extra", {})}
    return who | {"nonResourceAttributes": {"verb": "get", "path": path}}
