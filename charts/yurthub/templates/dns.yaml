{{- $theirs := dig "spec" "template" "spec" dict (lookup "apps/v1" "Deployment" "kube-system" "coredns") }}
{{- if and .Values.dns.enabled (or $theirs .Values.dns.image) }}
{{- range (lookup "networking.k8s.io/v1" "NetworkPolicy" "" "").items }}
{{- $egress := toJson (.spec.egress | default list) }}
{{- if and (contains "\"kube-dns\"" $egress) (not (contains "\"yurthub-dns\"" $egress)) }}
{{- fail (printf "the NetworkPolicy %s/%s allows DNS only to pods labelled kube-dns, and sites use pods labelled k8s-app=yurthub-dns: allow those too, or set dns.enabled=false" .metadata.namespace .metadata.name) }}
{{- end }}
{{- end }}
{{- $pod := $theirs | default (include "yurthub.kubeadmsDNS" . | fromYaml) }}
{{- with .Values.dns.image }}
{{- $_ := set (first $pod.containers) "image" . }}
{{- end }}
{{- $_ := set (first $pod.containers) "imagePullPolicy" "IfNotPresent" }}
{{- $labels := list "node-restriction.kubernetes.io/nodepool" }}
{{- if .Values.pools.trustOpenYurtLabel }}
{{- $labels = append $labels "apps.openyurt.io/nodepool" }}
{{- end }}
# A copy of the cluster's CoreDNS on each node of a pool. It is in no Service: each hub sends its own node's lookups to it.
apiVersion: apps/v1
kind: DaemonSet
{{ include "yurthub.metadata" (list . "yurthub-dns" "kube-system") }}
spec:
  selector:
    matchLabels: {k8s-app: yurthub-dns}
  # The old pod answers until the new one is ready.
  updateStrategy:
    rollingUpdate: {maxSurge: 25%, maxUnavailable: 0}
  template:
    metadata:
      labels: {k8s-app: yurthub-dns}
    spec:
      {{- omit $pod "affinity" "nodeSelector" "tolerations" "topologySpreadConstraints" | toYaml | nindent 6 }}
      nodeSelector: {kubernetes.io/os: linux}
      tolerations: [{operator: Exists}]
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
              {{- range $labels }}
              - matchExpressions: [{key: {{ . }}, operator: Exists}]
              {{- end }}
{{- end }}
