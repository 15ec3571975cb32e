import pytest

from kubewire.api.request_info import parse_request
from yurthub.upstream.client import _dated_by_apiserver


@pytest.mark.parametrize(
    ("path", "believed"),
    [
        ("/api/v1/nodes/a", True),
        ("/apis/coordination.k8s.io/v1/namespaces/kube-node-lease/leases/a", True),
        ("/api/v1/namespaces/shop/pods/till/proxy/", False),
        ("/apis/metrics.k8s.io/v1beta1/pods", False),
        ("/apis/metrics.k8s.io/v1beta1", False),
    ],
)
def test_the_time_is_never_taken_from_what_a_pod_may_have_answered(path, believed):
    assert _dated_by_apiserver(parse_request("GET", path)) == believed
