"""Objects and inputs that the filters react to, and what each filter should make of them, said a second way."""

import copy

from kubewire.api.resources import CONFIG_MAPS, ENDPOINT_SLICES, ENDPOINTS, PODS, SERVICES
from yurthub.filters.interface import FilterInputs, PodsAddress

TOPOLOGY, LISTEN, DISCARD = "openyurt.io/topologyKeys", "nodeport.openyurt.io/listen", "svc.openyurt.io/discard"
KEYS = ["default/kubernetes", "default/web", "shop/web", "kube-system/kube-proxy", "kube-system/kube-dns"]
PROXY_CONFIGURATION = "clientConnection:\n  kubeconfig: /var/lib/kube-proxy/kubeconfig.conf\nmode: nftables\n"
_LEFT_OUT = ("resourceVersion", "kind", "apiVersion", "targetPort")
# Each annotation with the pools that it lets listen; None stands for a pool that is not known yet.
LISTENERS = {"p": {"p"}, "*": {"p", "q", None}, "-p, *": {"q"}, "q,-q,-p,p": {"q"}, "-*,*,p": {"p"}, "": set()}


def random_inputs(rng):
    """With the Services that exist."""
    services = {key: rng.choice(["", "node", "pool"]) for key in KEYS if rng.random() < 0.8}
    port = rng.choice([None, PodsAddress("169.254.2.1", 10268), PodsAddress("169.254.2.9", 443, True)])
    topologies = {key: topology for key, topology in services.items() if topology}
    dns, withheld = (
        tuple(rng.sample(["10.1.0.1", "10.1.0.2", "fd00::5"], rng.randrange(3))),
        frozenset(rng.sample(KEYS, rng.randrange(3))),
    )
    return FilterInputs(
        "a",
        rng.choice(["p", "q", "", None]),
        frozenset(rng.sample("bc", rng.randrange(3))),
        topologies,
        port,
        dns,
        withheld,
    ), services


def random_object(rng, resource, key):
    namespace, name = key.split("/")
    metadata = {"namespace": namespace, "name": name, "uid": key, "labels": {"kubernetes.io/service-name": name}}
    nodes = [{"nodeName": node} if node != "-" else {} for node in rng.sample("abcd-", rng.randrange(5))]
    ports = [{"name": "other", "port": 1}, {"name": "https", "port": 6443}]
    if resource in (ENDPOINT_SLICES, ENDPOINTS) and rng.random() < 0.5:
        metadata["ownerReferences"] = [{"kind": "Service", "name": name, "uid": "s", "apiVersion": "v1"}]
    if resource == ENDPOINT_SLICES:
        endpoints = [{"addresses": [f"10.0.0.{n}"], "conditions": {}, **each} for n, each in enumerate(nodes)]
        return {
            "metadata": metadata,
            "addressType": rng.choice(["IPv4", "IPv6"]),
            "endpoints": endpoints,
            "ports": ports,
        }
    if resource == ENDPOINTS:
        lists = ("addresses", "notReadyAddresses")
        subsets = [{rng.choice(lists): [{"ip": f"10.0.0.{n}", **each}], "ports": ports} for n, each in enumerate(nodes)]
        return {"metadata": metadata, "subsets": subsets}
    if resource == SERVICES:
        offered = {LISTEN: rng.choice(list(LISTENERS)), DISCARD: rng.choice(["true", "false"]), "note": LISTEN}
        metadata["annotations"] = {name: value for name, value in offered.items() if rng.random() < 0.6}
        spec = {"type": rng.choice(["ClusterIP", "NodePort", "LoadBalancer"]), "clusterIP": "10.96.0.1"}
        spec |= {"clusterIPs": ["10.96.0.1", "fd00::1"], "ports": ports}
        return {"metadata": metadata, "spec": spec, "status": {"loadBalancer": {}}}
    if resource == CONFIG_MAPS:
        return {"metadata": metadata, "data": {rng.choice(["config.conf", "other"]): PROXY_CONFIGURATION}}
    assert resource == PODS
    names = rng.sample(["KUBERNETES_SERVICE_HOST", "KUBERNETES_SERVICE_PORT", "KUBERNETES_SERVICE_X"], 2)
    containers = {rng.choice(["containers", "initContainers"]): [{"env": [{"name": n, "value": "x"} for n in names]}]}
    return {"metadata": metadata, "spec": containers}


def expected(filter_name, body, inputs, services):
    """None if it is hidden."""
    body = copy.deepcopy(body)
    metadata, port, spec = body["metadata"], inputs.pods_port, body.get("spec", {})
    key, annotations = f"{metadata['namespace']}/{metadata['name']}", metadata.get("annotations", {})
    match filter_name:
        case "servicetopology" if reach := services.get(key, "node" if "ownerReferences" in metadata else ""):
            near = {"a", *(inputs.pool_nodes if reach == "pool" else ())}
            body["endpoints"] = [each for each in body.get("endpoints", ()) if each.get("nodeName") in near]
            body["subsets"] = [
                each
                for each in body.get("subsets", ())
                if (each.get("addresses") or each["notReadyAddresses"])[0].get("nodeName") in near
            ]
        case "discardcloudservice" if (spec["type"], annotations.get(DISCARD)) == ("LoadBalancer", "true"):
            return None
        case "nodeportisolation" if spec["type"] != "ClusterIP" and LISTEN in annotations and inputs.pool != "":
            return body if inputs.pool in LISTENERS[annotations[LISTEN]] else None
        case "masterservice" if port and key == "default/kubernetes":
            spec["clusterIP"], spec["clusterIPs"], spec["ports"][1]["port"] = port.host, [port.host], port.port
        case "inclusterconfig" if port and key == "kube-system/kube-proxy" and "config.conf" in body["data"]:
            body["data"]["config.conf"] = PROXY_CONFIGURATION.replace("  kubeconfig", "  #kubeconfig")
        case "serviceenvupdater" if port:
            for each in next(iter(spec.values()))[0]["env"]:
                each["value"] = {"HOST": port.host, "PORT": str(port.port), "X": "x"}[each["name"].rpartition("_")[2]]
        case "forwardkubesvctraffic" if port and port.has_service_names and key == "default/kubernetes":
            if body["addressType"] == "IPv4":
                body["endpoints"] = [{"addresses": [port.host], "conditions": {"ready": True}}]
                body["ports"][1]["port"] = port.port
        case "sitedns" if key == "kube-system/kube-dns":
            start = {"IPv4": "10.", "IPv6": "fd"}[body["addressType"]]
            own = [
                {"addresses": [each], "conditions": {"ready": True}, "nodeName": "a"}
                for each in inputs.site_dns
                if each.startswith(start)
            ]
            body["endpoints"] = own or body["endpoints"]
        case "readmission" if key in inputs.withheld_pods:
            return None
    return body


def comparable(value):
    """Without versions and types, and without the empty members that encodings write differently."""
    if isinstance(value, list):
        return list(map(comparable, value))
    if not isinstance(value, dict):
        return value
    kept = {name: comparable(each) for name, each in value.items() if name not in _LEFT_OUT}
    return {name: each for name, each in kept.items() if each not in (None, [], {})}
