{{- $nodes := dict "kind" "Group" "apiGroup" "rbac.authorization.k8s.io" "name" "system:nodes" -}}
{{- /* A hub mirrors only what its own node may list and watch. A node may already read Services. */ -}}
{{ include "yurthub.grant" (list . "yurthub-nodes" "" $nodes) }}
  - {apiGroups: [""], resources: [endpoints], verbs: [get, list, watch]}
  - {apiGroups: [discovery.k8s.io], resources: [endpointslices], verbs: [get, list, watch]}
  - {apiGroups: [apps.openyurt.io], resources: [nodepools], verbs: [list, watch]}
  {{- if .Values.pools.nodesMayListNodes }}
  - {apiGroups: [""], resources: [nodes], verbs: [list, watch]}
  {{- end }}
  {{- range .Values.pools.extraResources }}
  - {apiGroups: {{ toJson .apiGroups }}, resources: {{ toJson .resources }}, verbs: [get, list, watch]}
  {{- end }}
{{ include "yurthub.grant" (list . "yurthub-nodes-settings" "kube-system" $nodes) }}
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [yurthub-settings, kube-root-ca.crt]
    verbs: [get, list, watch]
  - {apiGroups: [""], resources: [configmaps], resourceNames: [yurt-hub-cfg], verbs: [list, watch]}
{{ include "yurthub.grant" (list . "yurthub-nodes" .Release.Namespace $nodes) }}
  # Each pool's record: the pool CA's certificate and the coordinators' addresses.
  - {apiGroups: [""], resources: [configmaps], verbs: [list, watch]}
  {{- if include "yurthub.recovers" . }}
  - {apiGroups: [""], resources: [secrets], resourceNames: [yurthub-recovery], verbs: [get]}
  {{- end }}
