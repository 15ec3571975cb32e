{{- if (.Values.tunnel).enabled }}
{{- $service := .Values.tunnel.service }}
{{- $proxies := dict "kind" "Group" "apiGroup" "rbac.authorization.k8s.io" "name" "yurthub:egress" -}}
apiVersion: v1
kind: Service
{{ include "yurthub.metadata" (list . "yurthub-tunnel" .Release.Namespace) }}
  {{- /* Else a site's kube-proxy would send the load balancer's address straight to the pods, which it cannot reach. */}}
  annotations: {{ merge (dict) $service.annotations (dict "svc.openyurt.io/discard" "true") | toJson }}
spec:
  type: {{ $service.type }}
  ipFamilyPolicy: PreferDualStack
  selector: {app.kubernetes.io/name: yurthub-gateway}
  ports:
    - name: tunnel
      port: {{ $service.port }}
      targetPort: tunnel
      {{- if eq $service.type "NodePort" }}
      nodePort: {{ $service.nodePort }}
      {{- end }}
---
# Egress proxies read its endpoints, and ask each gateway.
apiVersion: v1
kind: Service
{{ include "yurthub.metadata" (list . "yurthub-tunnel-egress" .Release.Namespace) }}
spec:
  clusterIP: None
  selector: {app.kubernetes.io/name: yurthub-gateway}
  ports:
    - {name: egress, port: 10280, targetPort: egress}
{{ include "yurthub.grant" (list . "yurthub-egress" .Release.Namespace $proxies) }}
  - {apiGroups: [discovery.k8s.io], resources: [endpointslices], verbs: [list, watch]}
{{- if not .Values.tunnel.tlsSecret }}
---
apiVersion: v1
kind: Secret
{{ include "yurthub.metadata" (list . "yurthub-tunnel-tls" .Release.Namespace) }}
type: kubernetes.io/tls
data: {{ include "yurthub.tunnelFiles" . }}
{{- end }}
{{- end }}
