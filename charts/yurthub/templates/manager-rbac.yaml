{{- if has .Release.Namespace (list "default" "kube-system" "kube-public" "kube-node-lease") }}
{{- fail (print "the manager could read all Secrets in " .Release.Namespace ", and every node its ConfigMaps: give the release a namespace of its own, with --namespace yurthub-system --create-namespace") }}
{{- end }}
{{- $manager := dict "kind" "ServiceAccount" "name" "yurthub-manager" "namespace" .Release.Namespace -}}
{{ include "yurthub.grant" (list . "yurthub-manager" "" $manager) }}
  - {apiGroups: [""], resources: [nodes], verbs: [get, list, watch, patch]}
  - {apiGroups: [yurthub.io], resources: [hubs], verbs: [get, list, watch, patch, delete]}
  # It cannot change a Pool's spec.
  - {apiGroups: [yurthub.io], resources: [pools], verbs: [get, list, watch, create, delete]}
  - {apiGroups: [yurthub.io], resources: [pools/status], verbs: [update]}
  - {apiGroups: [certificates.k8s.io], resources: [certificatesigningrequests], verbs: [list, watch]}
  - apiGroups: [certificates.k8s.io]
    resources: [certificatesigningrequests/approval, certificatesigningrequests/status]
    verbs: [update]
  - apiGroups: [certificates.k8s.io]
    resources: [signers]
    verbs: [approve, sign]
    resourceNames: [yurthub.io/pool, yurthub.io/current-key]
  - apiGroups: [certificates.k8s.io]
    resources: [signers]
    verbs: [approve]
    resourceNames:
      - kubernetes.io/kubelet-serving
      {{- if include "yurthub.recovers" . }}
      - kubernetes.io/kube-apiserver-client-kubelet
      {{- end }}
      {{- if .Values.join.organizations }}
      - kubernetes.io/kube-apiserver-client
  - {apiGroups: [authorization.k8s.io], resources: [subjectaccessreviews], verbs: [create]}
      {{- end }}
{{ include "yurthub.grant" (list . "yurthub-manager" .Release.Namespace $manager) }}
  - {apiGroups: [""], resources: [secrets, configmaps], verbs: [list, watch, create, update, delete]}
  - {apiGroups: [apps], resources: [deployments], verbs: [list, watch, create, update, delete]}
  - {apiGroups: [""], resources: [pods], verbs: [list, watch, delete]}
  # For the annotation that lists etcd's members. Through the status it can change nothing that a pod runs.
  - {apiGroups: [""], resources: [pods/status], verbs: [patch]}
  - {apiGroups: [""], resources: [serviceaccounts], resourceNames: [yurthub-coordinator], verbs: [list, watch]}
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [create]}
  - {apiGroups: [coordination.k8s.io], resources: [leases], resourceNames: [yurthub-manager], verbs: [get, update]}
{{ include "yurthub.grant" (list . "yurthub-manager-settings" "kube-system" $manager) }}
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [yurthub-settings, kube-root-ca.crt]
    verbs: [get, list, watch]
{{ include "yurthub.grant" (list . "yurthub-manager-service" "default" $manager) }}
  - {apiGroups: [""], resources: [services], resourceNames: [kubernetes], verbs: [list, watch]}
