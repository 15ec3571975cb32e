import asyncio
import functools
import json

import pytest
from aiohttp.test_utils import make_mocked_request

from kubewire.api.request_info import parse_request
from kubewire.runtime.tasks import first_of, now
from tests.support.virtual_time import run_on_virtual_time
from yurthub.filters.readmission import RejectedPods
from yurthub.request.caller import NODE, Caller
from yurthub.request.context import RequestContext

POD = Caller(False, [(b"authorization", b"Bearer any")])
REJECTED = {"phase": "Failed", "reason": "UnexpectedAdmissionError"}


@functools.cache
def mocked(method, target):
    """Making one takes milliseconds, and a test sends thousands."""
    return make_mocked_request(method, target, {"User-Agent": "kubelet/v1.34"})


def request(method, target, caller=NODE, body=None):
    context = RequestContext(mocked(method, target), parse_request(method, target), [], caller)
    context.body = json.dumps(body).encode()
    return context


def times_withheld(status, caller=NODE, relists_after=2):
    """For how long each try withheld the pod, from a kubelet that reports that status whenever it has the pod."""
    pods, spans, hidden = RejectedPods(), [], []

    def withhold(uids):
        if uids:
            hidden.append(now())
        elif hidden:
            spans.append(round(now() - hidden.pop()))

    async def kubelet():
        while now() < 2000:
            if not hidden:
                patch = {"metadata": {"uid": "u"}, "status": status}
                await pods.replay(request("PATCH", "/api/v1/namespaces/default/pods/a/status", caller, patch))
            elif now() - hidden[0] >= relists_after:
                pods.notice(request("GET", "/api/v1/pods"))
            await asyncio.sleep(0.25)

    pods.withhold = withhold
    run_on_virtual_time(first_of(kubelet(), *(loop() for loop in pods.loops().values())))
    return spans


def test_a_rejected_pod_is_offered_again_less_and_less_often():
    assert times_withheld(REJECTED)[:8] == [8, 14, 26, 50, 98, 194, 302, 302]


def test_it_stays_hidden_until_kubelet_has_listed_without_it():
    assert times_withheld(REJECTED, relists_after=30)[0] == 36


@pytest.mark.parametrize(
    "status", [{"phase": "Running"}, {"phase": "Failed", "reason": "Evicted"}, {"phase": "Failed"}, []]
)
def test_a_pod_that_was_admitted_is_never_hidden(status):
    assert times_withheld(status) == []


def test_only_the_node_can_have_a_pod_hidden():
    assert times_withheld(REJECTED, POD) == []
