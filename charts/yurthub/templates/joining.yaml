{{- $approvals := "system:certificates.k8s.io:certificatesigningrequests" }}
{{- $group := dict "kind" "Group" "apiGroup" "rbac.authorization.k8s.io" }}
{{- $joiners := list }}
{{- range .Values.join.groups }}
{{- $joiners = append $joiners (merge (dict "name" .) $group) }}
{{- end }}
{{- if $joiners }}
{{ include "yurthub.binding" (list . "yurthub-join" "" "system:node-bootstrapper" $joiners) }}
{{ include "yurthub.binding" (list . "yurthub-join-approval" "" (print $approvals ":nodeclient") $joiners) }}
{{- end }}
{{- if .Values.join.allowRenewal }}
{{- $nodes := list (merge (dict "name" "system:nodes") $group) }}
{{ include "yurthub.binding" (list . "yurthub-renewal" "" (print $approvals ":selfnodeclient") $nodes) }}
{{- end }}
{{- if .Values.join.publishCA }}
{{ include "yurthub.grant" (list . "yurthub-ca" "kube-public" (merge (dict "name" "system:unauthenticated") $group)) }}
  - {apiGroups: [""], resources: [configmaps], resourceNames: [kube-root-ca.crt], verbs: [get]}
{{- end }}
{{- if include "yurthub.recovers" . }}
---
# Each hub keeps this account's token, to hand in a request when its certificate has expired. It approves nothing.
apiVersion: v1
kind: ServiceAccount
{{ include "yurthub.metadata" (list . "yurthub-recovery" .Release.Namespace) }}
automountServiceAccountToken: false
---
apiVersion: v1
kind: Secret
type: kubernetes.io/service-account-token
{{ include "yurthub.metadata" (list . "yurthub-recovery" .Release.Namespace) }}
  annotations: {kubernetes.io/service-account.name: yurthub-recovery}
{{- $account := dict "kind" "ServiceAccount" "name" "yurthub-recovery" "namespace" .Release.Namespace }}
{{ include "yurthub.grant" (list . "yurthub-recovery" "" $account) }}
  - {apiGroups: [certificates.k8s.io], resources: [certificatesigningrequests], verbs: [create, list, watch]}
{{- end }}
