# A node's identity may already read Services. A hub mirrors only what its own node may list and
# watch, so add a rule here for each resource that you add to --pool-scope-resources.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: yurthub-pool-scope
rules:
  - apiGroups: [""]
    resources: [endpoints]
    verbs: [get, list, watch]
  - apiGroups: [discovery.k8s.io]
    resources: [endpointslices]
    verbs: [get, list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: yurthub-pool-scope
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: yurthub-pool-scope
subjects:
  - apiGroup: rbac.authorization.k8s.io
    kind: Group
    name: system:nodes
