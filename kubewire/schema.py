"""Field numbers and JSON names of the messages that we read as protobuf.

Each field is `NUMBER NAME TYPE`. The name is the JSON name, and its last character says when the
apiserver's JSON has the field:

    name     unless it is zero or empty
    name?    whenever the protobuf has it (a Go pointer)
    name!    always

A type is `string`, `bytes`, `int32`, `int64`, `bool`, `map` (strings to strings) or a message; `[]`
before it makes a list. A field that is missing here is never dropped: see UnknownFieldError.
"""

MESSAGES = {
    # The envelope, and what travels in it.
    "TypeMeta": "1 apiVersion string, 2 kind string",
    "Envelope": "1 typeMeta TypeMeta, 2 raw? bytes",
    "RawObject": "1 raw bytes",
    "WatchEvent": "1 type string, 2 object RawObject",
    "List": "1 metadata ListMeta, 2 items []bytes",
    "AnyObject": "1 metadata ObjectMeta",
    "Status": """1 metadata! ListMeta, 2 status string, 3 message string, 4 reason string,
        5 details? StatusDetails, 6 code int32""",
    "StatusDetails": """1 name string, 2 group string, 3 kind string, 4 causes []StatusCause,
        5 retryAfterSeconds int32, 6 uid string""",
    "StatusCause": "1 reason string, 2 message string, 3 field string",
    # These three are not objects in JSON; `protobuf` converts each by its own rule.
    "Time": "1 seconds int64, 2 nanos int32",
    "IntOrString": "1 type int64, 2 intVal int32, 3 strVal string",
    "FieldsV1": "1 raw bytes",
    # Metadata.
    "Pair": "1 key string, 2 value string",
    "ListMeta": "1 selfLink string, 2 resourceVersion string, 3 continue string, 4 remainingItemCount? int64",
    "ObjectMeta": """1 name string, 2 generateName string, 3 namespace string, 4 selfLink string,
        5 uid string, 6 resourceVersion string, 7 generation int64, 8 creationTimestamp Time,
        9 deletionTimestamp? Time, 10 deletionGracePeriodSeconds? int64, 11 labels map,
        12 annotations map, 13 ownerReferences []OwnerReference, 14 finalizers []string,
        17 managedFields []ManagedFields""",
    "OwnerReference": """1 kind! string, 3 name! string, 4 uid! string, 5 apiVersion! string,
        6 controller? bool, 7 blockOwnerDeletion? bool""",
    "ManagedFields": """1 manager string, 2 operation string, 3 apiVersion string, 4 time? Time,
        6 fieldsType string, 7 fieldsV1? FieldsV1, 8 subresource string""",
    "Condition": """1 type! string, 2 status! string, 3 observedGeneration int64,
        4 lastTransitionTime! Time, 5 reason! string, 6 message! string""",
    "Reference": """1 kind string, 2 namespace string, 3 name string, 4 uid string, 5 apiVersion string,
        6 resourceVersion string, 7 fieldPath string""",
    # Only the fields that the hub looks at. These are never converted for a client.
    "TokenRequest": "2 spec TokenSpec, 3 status TokenStatus",
    "TokenSpec": "1 audiences []string, 3 boundObjectRef? BoundObject, 4 expirationSeconds? int64",
    "BoundObject": "1 kind string, 3 name string, 4 uid string",
    "TokenStatus": "1 token string",
    "Pod": "1 metadata ObjectMeta, 3 status PodStatus",
    "PodStatus": "2 conditions []PodCondition, 12 podIPs []PodIP",
    "PodCondition": "1 type string, 2 status string",
    "PodIP": "1 ip string",
    "PodEnvironment": "2 spec PodSpec",
    "PodSpec": "2 containers []Container, 20 initContainers []Container",
    "Container": "7 env []EnvVar",
    "EnvVar": "1 name string, 2 value string, 3 valueFrom? bytes",
    "ConfigMap": "2 data map",
    "Lease": "2 spec LeaseSpec",
    "LeaseSpec": "1 holderIdentity string",
    # /v1/services
    "Service": "1 metadata! ObjectMeta, 2 spec! ServiceSpec, 3 status! ServiceStatus",
    "ServiceSpec": """1 ports []ServicePort, 2 selector map, 3 clusterIP string, 4 type string,
        5 externalIPs []string, 7 sessionAffinity string, 8 loadBalancerIP string,
        9 loadBalancerSourceRanges []string, 10 externalName string, 11 externalTrafficPolicy string,
        12 healthCheckNodePort int32, 13 publishNotReadyAddresses bool,
        14 sessionAffinityConfig? Affinity, 17 ipFamilyPolicy? string, 18 clusterIPs []string,
        19 ipFamilies []string, 20 allocateLoadBalancerNodePorts? bool, 21 loadBalancerClass? string,
        22 internalTrafficPolicy? string, 23 trafficDistribution? string""",
    "ServicePort": """1 name string, 2 protocol string, 3 port! int32, 4 targetPort! IntOrString,
        5 nodePort int32, 6 appProtocol? string""",
    "Affinity": "1 clientIP? ClientAffinity",
    "ClientAffinity": "1 timeoutSeconds? int32",
    "ServiceStatus": "1 loadBalancer! Balancer, 2 conditions []Condition",
    "Balancer": "1 ingress []Ingress",
    "Ingress": "1 ip string, 2 hostname string, 3 ipMode? string, 4 ports []IngressPort",
    "IngressPort": "1 port! int32, 2 protocol! string, 3 error? string",
    # /v1/endpoints
    "Endpoints": "1 metadata! ObjectMeta, 2 subsets []Subset",
    "Subset": "1 addresses []Address, 2 notReadyAddresses []Address, 3 ports []SubsetPort",
    "Address": "1 ip! string, 2 targetRef? Reference, 3 hostname string, 4 nodeName? string",
    "SubsetPort": "1 name string, 2 port! int32, 3 protocol string, 4 appProtocol? string",
    # discovery.k8s.io/v1/endpointslices
    "EndpointSlice": """1 metadata! ObjectMeta, 2 endpoints! []Endpoint, 3 ports! []SlicePort,
        4 addressType! string""",
    "Endpoint": """1 addresses! []string, 2 conditions! Readiness, 3 hostname? string,
        4 targetRef? Reference, 5 deprecatedTopology map, 6 nodeName? string, 7 zone? string,
        8 hints? Hints""",
    "Readiness": "1 ready? bool, 2 serving? bool, 3 terminating? bool",
    "Hints": "1 forZones []Hint, 2 forNodes []Hint",
    "Hint": "1 name! string",
    "SlicePort": "1 name? string, 2 protocol? string, 3 port? int32, 4 appProtocol? string",
}
