{{- if .Values.gateway.enabled }}
{{- $gateway := .Values.gateway }}
{{- $secret := required "gateway.tlsSecret must name a Secret with tls.crt and tls.key" $gateway.tlsSecret }}
{{- $volumes := append $gateway.extraVolumes (dict "name" "tls" "secret" (dict "secretName" $secret)) }}
{{- $mounts := append $gateway.extraVolumeMounts (dict "name" "tls" "mountPath" "/etc/yurthub/gateway" "readOnly" true) }}
{{- $own := list . (mergeOverwrite (deepCopy $gateway) (dict "extraVolumes" $volumes "extraVolumeMounts" $mounts)) }}
{{- $account := dict "kind" "ServiceAccount" "name" "yurthub-gateway" "namespace" .Release.Namespace -}}
apiVersion: v1
kind: ServiceAccount
{{ include "yurthub.metadata" (list . "yurthub-gateway" .Release.Namespace) }}
{{ include "yurthub.grant" (list . "yurthub-gateway" "" $account) }}
  - {apiGroups: [authorization.k8s.io], resources: [subjectaccessreviews], verbs: [create]}
  - {apiGroups: [""], resources: [services, endpoints], verbs: [list, watch]}
  - {apiGroups: [discovery.k8s.io], resources: [endpointslices], verbs: [list, watch]}
  {{- range .Values.pools.extraResources }}
  - {apiGroups: {{ toJson .apiGroups }}, resources: {{ toJson .resources }}, verbs: [list, watch]}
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
            - --port=10272
            - --serve-address=$(POD_IP)
            - --serve-port=10273
            - --tls-cert-file=/etc/yurthub/gateway/tls.crt
            - --tls-private-key-file=/etc/yurthub/gateway/tls.key
            - {{ printf "--client-ca-file=%s" $gateway.clientCAFile | quote }}
          env:
            - name: POD_IP
              valueFrom: {fieldRef: {fieldPath: status.podIP}}
          {{- include "yurthub.container" $own | nindent 10 }}
          ports:
            - {name: deltas, containerPort: 10272}
            - {name: management, containerPort: 10273}
          {{- include "yurthub.probes" . | nindent 10 }}
{{- end }}
