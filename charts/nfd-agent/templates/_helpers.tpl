{{/* The first four take (list $ COMPONENT). */}}

{{- define "nfd-agent.name" -}}
{{ (first .).Release.Name | trunc 40 | trimSuffix "-" }}-{{ last . }}
{{- end }}

{{- define "nfd-agent.selector" -}}
app.kubernetes.io/name: nfd-agent
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{- define "nfd-agent.metadata" -}}
name: {{ include "nfd-agent.name" . | quote }}
labels:
  {{- include "nfd-agent.selector" . | nindent 2 }}
  app.kubernetes.io/managed-by: {{ (first .).Release.Service }}
{{- end }}

{{- define "nfd-agent.account" -}}
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "nfd-agent.metadata" . | nindent 2 }}
  namespace: {{ (first .).Release.Namespace | quote }}
{{- end }}

{{/* Binds the role of a component to the account of another. It takes (list $ ACCOUNT ROLE_KIND ROLE). */}}
{{- define "nfd-agent.binds" -}}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: {{ index . 2 }}
  name: {{ include "nfd-agent.name" (list (first .) (last .)) | quote }}
subjects:
  - kind: ServiceAccount
    name: {{ include "nfd-agent.name" (list (first .) (index . 1)) | quote }}
    namespace: {{ (first .).Release.Namespace | quote }}
{{- end }}

{{/* What all containers share. It takes (list $ VALUES). */}}
{{- define "nfd-agent.container" -}}
{{- $root := first . -}}
name: nfd-agent
image: {{ printf "%s:%v" $root.Values.image.repository ($root.Values.image.tag | default $root.Chart.AppVersion) | quote }}
imagePullPolicy: {{ $root.Values.image.pullPolicy }}
command: [nfd-agent]
ports:
  - {name: management, containerPort: 10280}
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
resources: {{ toJson (last .).resources }}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
  seccompProfile: {type: RuntimeDefault}
{{- end }}
