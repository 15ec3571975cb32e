{{/* Names are fixed: hubs must find the objects with no flag, so a cluster has one release. */}}

{{/* It takes (list $ NAME NAMESPACE); the namespace is "" for an object of the whole cluster. */}}
{{- define "yurthub.metadata" -}}
metadata:
  name: {{ index . 1 }}
  {{- with index . 2 }}
  namespace: {{ quote . }}
  {{- end }}
  labels:
    app.kubernetes.io/part-of: yurthub
    app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
    app.kubernetes.io/managed-by: {{ (first .).Release.Service }}
{{- end }}

{{/* It takes (list $ NAME NAMESPACE ROLE SUBJECTS). */}}
{{- define "yurthub.binding" -}}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ if not (index . 2) }}Cluster{{ end }}RoleBinding
{{ include "yurthub.metadata" . }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: {{ if not (index . 2) }}Cluster{{ end }}Role
  name: {{ index . 3 | quote }}
subjects: {{ index . 4 | toJson }}
{{- end }}

{{/* A binding, and its role up to the rules, which follow. It takes (list $ NAME NAMESPACE SUBJECT). */}}
{{- define "yurthub.grant" -}}
{{ include "yurthub.binding" (list (first .) (index . 1) (index . 2) (index . 1) (list (index . 3))) }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ if not (index . 2) }}Cluster{{ end }}Role
{{ include "yurthub.metadata" . }}
rules:
{{- end }}

{{- define "yurthub.recovers" -}}
{{ if regexMatch "[1-9]" (toString .Values.join.recoveryWindow) }}true{{ end }}
{{- end }}

{{/* What the manager's and the coordinators' containers share. It takes (list $ VALUES). */}}
{{- define "yurthub.container" -}}
{{- $root := first . -}}
image: {{ printf "%s:%v" $root.Values.image.repository ($root.Values.image.tag | default $root.Chart.AppVersion) | quote }}
imagePullPolicy: {{ $root.Values.image.pullPolicy }}
args: {{ toJson (last .).extraArgs }}
resources: {{ toJson (last .).resources }}
volumeMounts: {{ toJson (last .).extraVolumeMounts }}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
{{- end }}

{{/* The same for their pods. */}}
{{- define "yurthub.pod" -}}
imagePullSecrets: {{ toJson (first .).Values.imagePullSecrets }}
nodeSelector: {{ toJson (last .).nodeSelector }}
tolerations: {{ toJson (last .).tolerations }}
priorityClassName: {{ quote (last .).priorityClassName }}
volumes: {{ toJson (last .).extraVolumes }}
securityContext:
  runAsNonRoot: true
  runAsUser: 65532
  runAsGroup: 65532
  seccompProfile: {type: RuntimeDefault}
{{- end }}

{{/*
Whoever runs the manager or the gateway has its rights, so they need a label that no node can give itself.
It takes the name.
*/}}
{{- define "yurthub.inCloud" -}}
affinity:
  nodeAffinity:
    requiredDuringSchedulingIgnoredDuringExecution:
      nodeSelectorTerms:
        - matchExpressions:
            - {key: node-role.kubernetes.io/control-plane, operator: Exists}
            - {key: node-restriction.kubernetes.io/nodepool, operator: DoesNotExist}
            - {key: openyurt.io/is-edge-worker, operator: NotIn, values: ["true"]}
        - matchExpressions:
            - {key: node-restriction.kubernetes.io/cloud, operator: In, values: ["true"]}
            - {key: node-restriction.kubernetes.io/nodepool, operator: DoesNotExist}
            - {key: openyurt.io/is-edge-worker, operator: NotIn, values: ["true"]}
    preferredDuringSchedulingIgnoredDuringExecution:
      - weight: 100
        preference:
          matchExpressions: [{key: node-role.kubernetes.io/control-plane, operator: Exists}]
  podAntiAffinity:
    preferredDuringSchedulingIgnoredDuringExecution:
      - weight: 10
        podAffinityTerm:
          topologyKey: kubernetes.io/hostname
          labelSelector:
            matchLabels: {app.kubernetes.io/name: {{ . }} }
{{- end }}

{{/* For a container with a port named management. */}}
{{- define "yurthub.probes" -}}
startupProbe:
  httpGet: {path: /v1/healthz, port: management}
  periodSeconds: 2
  failureThreshold: 60
livenessProbe:
  httpGet: {path: /v1/healthz, port: management}
  timeoutSeconds: 5
readinessProbe:
  httpGet: {path: /v1/readyz, port: management}
  timeoutSeconds: 5
{{- end }}

{{/* A CoreDNS pod that uses what kubeadm installs, for when there is no cluster to copy one from. */}}
{{- define "yurthub.kubeadmsDNS" -}}
serviceAccountName: coredns
priorityClassName: system-cluster-critical
dnsPolicy: Default
volumes: [{name: corefile, configMap: {name: coredns}}]
containers:
  - name: coredns
    args: [-conf, /etc/coredns/Corefile]
    volumeMounts: [{name: corefile, mountPath: /etc/coredns, readOnly: true}]
    readinessProbe: {httpGet: {path: /ready, port: 8181}}
    resources: {requests: {cpu: 20m, memory: 70Mi}, limits: {memory: 170Mi}}
    securityContext:
      allowPrivilegeEscalation: false
      readOnlyRootFilesystem: true
      capabilities: {add: [NET_BIND_SERVICE], drop: [ALL]}
{{- end }}
