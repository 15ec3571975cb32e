{{- if or .Values.gateway.enabled (.Values.tunnel).enabled }}
{{- $gateway := .Values.gateway }}
{{- $volumes := $gateway.extraVolumes }}
{{- $mounts := $gateway.extraVolumeMounts }}
{{- if $gateway.enabled }}
{{- $secret := required "gateway.tlsSecret must name a Secret with tls.crt and tls.key" $gateway.tlsSecret }}
{{- $volumes = append $volumes (dict "name" "tls" "secret" (dict "secretName" $secret)) }}
{{- $mounts = append $mounts (dict "name" "tls" "mountPath" "/etc/yurthub/gateway" "readOnly" true) }}
{{- end }}
{{- if (.Values.tunnel).enabled }}
{{- $secret := .Values.tunnel.tlsSecret | default "yurthub-tunnel-tls" }}
{{- $volumes = append $volumes (dict "name" "tunnel-tls" "secret" (dict "secretName" $secret)) }}
{{- $mounts = append $mounts (dict "name" "tunnel-tls" "mountPath" "/etc/yurthub/tunnel" "readOnly" true) }}
{{- end }}
{{- $own := list . (mergeOverwrite (deepCopy $gateway) (dict "extraVolumes" $volumes "extraVolumeMounts" $mounts)) }}
{{- $account := dict "kind" "ServiceAccount" "name" "yurthub-gateway" "namespace" .Release.Namespace -}}
apiVersion: v1
kind: ServiceAccount
{{ include "yurthub.metadata" (list . "yurthub-gateway" .Release.Namespace) }}
{{- if $gateway.enabled }}
{{ include "yurthub.grant" (list . "yurthub-gateway" "" $account) }}
  - {apiGroups: [authorization.k8s.io], resources: [subjectaccessreviews], verbs: [create]}
  - {apiGroups: [""], resources: [configmaps], verbs: [list]}
  - {apiGroups: [""], resources: [services, endpoints, nodes], verbs: [list, watch]}
  - {apiGroups: [discovery.k8s.io], resources: [endpointslices], verbs: [list, watch]}
  {{- range .Values.pools.extraResources }}
  - {apiGroups: {{ toJson .apiGroups }}, resources: {{ toJson .resources }}, verbs: [list, watch]}
  {{- end }}
{{- if ne (toString $gateway.renewsLeases) "false" }}
{{ include "yurthub.grant" (list . "yurthub-gateway" "kube-node-lease" $account) }}
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [get, update]}
{{- end }}
---
apiVersion: v1
kind: Service
{{ include "yurthub.metadata" (list . "yurthub-gateway" .Release.Namespace) }}
  {{- /* Else a site's kube-proxy would send the load balancer's address straight to the pods, which it cannot reach. */}}
  annotations: {{ merge (dict) $gateway.service.annotations (dict "svc.openyurt.io/discard" "true") | toJson }}
spec:
  type: {{ $gateway.service.type }}
  selector: {app.kubernetes.io/name: yurthub-gateway}
  ports:
    - name: deltas
      port: {{ $gateway.service.port }}
      targetPort: deltas
      {{- with $gateway.service.nodePort }}
      nodePort: {{ . }}
      {{- end }}
{{- end }}
---
apiVersion: apps/v1
kind: Deployment
{{ include "yurthub.metadata" (list . "yurthub-gateway" .Release.Namespace) }}
spec:
  replicas: {{ $gateway.replicas }}
  selector:
    matchLabels: {app.kubernetes.io/name: yurthub-gateway}
  template:
    metadata:
      labels: {app.kubernetes.io/name: yurthub-gateway}
    spec:
      serviceAccountName: yurthub-gateway
      {{- include "yurthub.pod" $own | nindent 6 }}
      {{- include "yurthub.inCloud" "yurthub-gateway" | nindent 6 }}
      containers:
        - name: gateway
          command:
            - pool-coordinator
            - gateway
            - --bind-address=$(POD_IP)
            - --serve-address=$(POD_IP)
            - --serve-port=10273
            {{- if $gateway.enabled }}
            - --port=10272
            - --tls-cert-file=/etc/yurthub/gateway/tls.crt
            - --tls-private-key-file=/etc/yurthub/gateway/tls.key
            {{- end }}
            {{- if (.Values.tunnel).enabled }}
            - --tunnel-pki-dir=/etc/yurthub/tunnel
            {{- end }}
            - {{ printf "--client-ca-file=%s" $gateway.clientCAFile | quote }}
          env:
            - name: POD_IP
              valueFrom: {fieldRef: {fieldPath: status.podIP}}
          {{- include "yurthub.container" $own | nindent 10 }}
          ports:
            {{- if $gateway.enabled }}
            - {name: deltas, containerPort: 10272}
            {{- end }}
            {{- if (.Values.tunnel).enabled }}
            - {name: tunnel, containerPort: 10279}
            - {name: egress, containerPort: 10280}
            {{- end }}
            - {name: management, containerPort: 10273}
          {{- include "yurthub.probes" . | nindent 10 }}
{{- end }}
