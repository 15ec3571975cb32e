{{- $own := list . .Values.manager -}}
apiVersion: v1
kind: ServiceAccount
{{ include "yurthub.metadata" (list . "yurthub-manager" .Release.Namespace) }}
---
apiVersion: apps/v1
kind: Deployment
{{ include "yurthub.metadata" (list . "yurthub-manager" .Release.Namespace) }}
spec:
  replicas: {{ .Values.manager.replicas }}
  selector:
    matchLabels: {app.kubernetes.io/name: yurthub-manager}
  template:
    metadata:
      labels: {app.kubernetes.io/name: yurthub-manager}
    spec:
      serviceAccountName: yurthub-manager
      {{- include "yurthub.pod" $own | nindent 6 }}
      affinity:
        # Whoever runs it can read the pool CA, so it stays off the pools' nodes.
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
              - matchExpressions:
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
                  matchLabels: {app.kubernetes.io/name: yurthub-manager}
      containers:
        - name: manager
          command: [pool-coordinator, manager, --bind-address=$(POD_IP), --port={{ .Values.manager.port }}]
          env:
            - name: POD_IP
              valueFrom: {fieldRef: {fieldPath: status.podIP}}
          {{- include "yurthub.container" $own | nindent 10 }}
          ports:
            - {name: management, containerPort: {{ .Values.manager.port }}}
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
