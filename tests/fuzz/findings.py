"""Inputs that once broke a parser, each with its target."""

from kubewire.codec import protobuf

_META = {"name": "a", "resourceVersion": "1"}
_GRPC_START = b"\0\0\0\4\0\0\0\0\0" + b"\0\0\1\1\4\0\0\0\1\x88"
_GRPC_END = b"\0\0\x0f\1\5\0\0\0\1\0\x0bgrpc-status\x010"


def _managed(raw):
    return protobuf.serialize("Service", {"metadata": _META | {"managedFields": [{"fieldsV1": {"raw": raw}}]}})


def _container(grace):
    annotations = {"io.kubernetes.pod.terminationGracePeriod": grace}
    return protobuf.serialize("CriContainers", {"items": [{"id": "c", "annotations": annotations}]})


FINDINGS = {
    "a Status whose causes are a number": ("json-status", {"code": 504, "details": {"causes": 0}}),
    "a Status whose code is no int32": ("json-status", {"code": 2**31}),
    "a Status whose delay is text": ("json-status", {"code": 429, "details": {"retryAfterSeconds": "a"}}),
    "an indented reply that is not JSON": ("cached-json", '{"kind"\n"Service"}'),
    "a gRPC message that is cut short": ("grpc-reply", _GRPC_START + b"\0\0\7\0\0\0\0\0\1\0\0\0\0\x09hi" + _GRPC_END),
    "an ORIGIN frame": ("grpc-reply", _GRPC_START + b"\0\0\0\x0c\0\0\0\0\0"),
    "an object on two lines": ("json-object", '{"metadata":\n{"name":"a","resourceVersion":"1"}}'),
    "an object after a space": ("json-object", ' {"metadata":{"name":"a","resourceVersion":"1"}}'),
    "a key that is not UTF-8": ("json-object", b'{"metadata":{"name":"a","resourceVersion":"1"},"\xff":1}'),
    "managed fields that are not JSON": ("services-to-json", _managed(b'{"a')),
    "managed fields on two lines": ("services-to-json", _managed(b"{\n}")),
    "a grace period of 5,000 digits": ("runtime-reply", _container("9" * 5000)),
    "an escape past Unicode": ("document", '"\\U00FFFFFF"'),
    "an escape past an int32": ("document", '"\\UFFFFFFFF"'),
    "a YAML version of 5,000 digits": ("document", f"%YAML {'1' * 5000}.1\n---\na"),
    "a bool past an int64": ("subjectaccessreviews-json", {"status": {"allowed": 2**63}}),
}
