# For a cluster without the chart, which grants the same.
#
# A node's identity may already read Services. A hub mirrors only what its own node may list and
# watch, so add a rule here for each resource that you make pool-scope.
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
  # For the pool's spec.poolScopeMetadata, in a cluster that has OpenYurt's NodePools.
  - apiGroups: [apps.openyurt.io]
    resources: [nodepools]
    verbs: [list, watch]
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
---
# The servicetopology filter must know the pool's nodes. This also lets a pool share Nodes.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: yurthub-filters
  labels: {app.kubernetes.io/component: filters}
rules:
  - {apiGroups: [""], resources: [nodes], verbs: [list, watch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: yurthub-filters
  labels: {app.kubernetes.io/component: filters}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: yurthub-filters}
subjects:
  - {apiGroup: rbac.authorization.k8s.io, kind: Group, name: "system:nodes"}
---
# The filters' configuration.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: yurthub-filters
  namespace: kube-system
  labels: {app.kubernetes.io/component: filters}
rules:
  - {apiGroups: [""], resources: [configmaps], resourceNames: [yurt-hub-cfg], verbs: [list, watch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: yurthub-filters
  namespace: kube-system
  labels: {app.kubernetes.io/component: filters}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: yurthub-filters}
subjects:
  - {apiGroup: rbac.authorization.k8s.io, kind: Group, name: "system:nodes"}
