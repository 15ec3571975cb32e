"""Seeded Services, Endpoints and EndpointSlices that between them set every field of our schema."""

SERVICES = ("/api/v1", "services")
ENDPOINTS = ("/api/v1", "endpoints")
SLICES = ("/apis/discovery.k8s.io/v1", "endpointslices")
RESOURCES = (SERVICES, ENDPOINTS, SLICES)

LABEL_KEYS = ["app", "tier", "example.com/zone", "in", "n"]
LABEL_VALUES = ["web", "db", "", "7", "12", "007", "notin", "A_b.c"]
TIMES = ["2020-02-29T23:59:59Z", "1969-07-20T20:17:00Z", "0000-02-29T00:00:00Z", "9999-12-31T23:59:59Z"]
TEXTS = ["", "plain", '<&> "quoted" \\', "line\nbreak\ttab", "\u00e9\u4e16\U0001f600\u2028", "x" * 40_000]


def path(resource, namespace=None, name=None):
    prefix, plural = resource
    return prefix + (f"/namespaces/{namespace}" if namespace else "") + f"/{plural}" + (f"/{name}" if name else "")


def small_slice(name, labels=None, **metadata):
    return {"metadata": {"name": name, "labels": labels or {}, **metadata}, "addressType": "IPv4", "endpoints": []}


class Objects:
    def __init__(self, rng):
        self.rng = rng

    def make(self, resource, name):
        body = {SERVICES: self.service, ENDPOINTS: self.endpoints, SLICES: self.slice}[resource]()
        return {"metadata": self.metadata(name), **body}

    def some(self, **fields):
        return {name: value for name, value in fields.items() if self.rng.random() < 0.6}

    def few(self, make, least=0):
        return [make(index) for index in range(self.rng.randint(least, 3))]

    def flag(self):
        return self.rng.random() < 0.5

    def address(self):
        return f"10.{self.rng.randrange(256)}.{self.rng.randrange(256)}.{self.rng.randrange(1, 255)}"

    def labels(self):
        return {key: self.rng.choice(LABEL_VALUES) for key in LABEL_KEYS if self.flag()}

    def metadata(self, name):
        owner = {"apiVersion": "apps/v1", "kind": "Deployment", "name": "owner", "uid": "1234"}
        owner |= self.some(controller=self.flag(), blockOwnerDeletion=self.flag())
        optional = self.some(annotations={"note": self.rng.choice(TEXTS)}, ownerReferences=[owner], generateName="g-")
        finalizers = {"finalizers": ["example.com/hold"]} if self.rng.random() < 0.15 else {}
        return {"name": name, "labels": self.labels(), **optional, **finalizers}

    def reference(self):
        return self.some(
            kind="Pod", namespace="ns", name="pod", uid="5678", apiVersion="v1", resourceVersion="9", fieldPath="spec"
        )

    def port(self, index):
        protocol = self.rng.choice(["TCP", "UDP", "SCTP"])
        return {"name": f"p{index}", "port": 80 + index, **self.some(protocol=protocol, appProtocol="example.com/x")}

    def service(self):
        kind = self.rng.choice(["ClusterIP", "headless", "NodePort", "LoadBalancer", "LoadBalancer", "ExternalName"])
        if kind == "ExternalName":
            return {"spec": {"type": kind, "externalName": "db.example.com"}}
        ports = self.few(lambda index: self.port(index) | self.some(targetPort=self.rng.choice([8080, "web"])), 1)
        spec = {"ports": ports, "type": kind}
        spec |= self.some(
            selector=self.labels(),
            publishNotReadyAddresses=self.flag(),
            internalTrafficPolicy=self.rng.choice(["Local", "Cluster"]),
            trafficDistribution="PreferClose",
            ipFamilyPolicy="PreferDualStack",
        )
        if kind == "headless":
            return {"spec": spec | {"type": "ClusterIP", "clusterIP": "None"}}
        if self.flag():
            spec |= {"sessionAffinity": "ClientIP", "sessionAffinityConfig": {"clientIP": {"timeoutSeconds": 60}}}
        if kind == "LoadBalancer":
            spec |= self.some(
                externalIPs=["192.0.2.1"],
                loadBalancerIP="192.0.2.2",
                loadBalancerSourceRanges=["192.0.2.0/24"],
                externalTrafficPolicy="Local",
                allocateLoadBalancerNodePorts=self.flag(),
                loadBalancerClass="example.com/balancer",
            )
        return {"spec": spec}

    def service_status(self):
        ports = [{"port": 80, "protocol": "TCP", **self.some(error="example.com/Broken")}]
        ingress = [{"ip": "192.0.2.3", "ipMode": "Proxy", "ports": ports}, {"hostname": "lb.example.com"}]
        condition = {"type": "Ready", "status": "True", "reason": "Fine", "message": self.rng.choice(TEXTS[:4])}
        condition |= {"lastTransitionTime": self.rng.choice(TIMES)}
        return {
            "status": {
                "loadBalancer": {"ingress": ingress},
                "conditions": [condition | self.some(observedGeneration=3)],
            }
        }

    def endpoints(self):
        def address(_):
            return {"ip": self.address(), **self.some(hostname="host", nodeName="node-1", targetRef=self.reference())}

        def subset(_):
            return {
                "addresses": self.few(address, 1),
                "notReadyAddresses": self.few(address),
                "ports": self.few(self.port),
            }

        return {"subsets": self.few(subset)}

    def slice(self):
        def endpoint(_):
            conditions = self.some(ready=self.flag(), serving=self.flag(), terminating=self.flag())
            hints = self.some(forZones=[{"name": "zone-a"}], forNodes=[{"name": "node-1"}])
            optional = self.some(hostname="host", nodeName="node-1", zone=self.rng.choice(["zone-a", ""]), hints=hints)
            return {
                "addresses": [self.address()],
                **optional,
                **self.some(conditions=conditions, targetRef=self.reference()),
            }

        ports = self.rng.choice([self.few(self.port), [{}], []])
        return {"addressType": "IPv4", "endpoints": self.few(endpoint), "ports": ports}
