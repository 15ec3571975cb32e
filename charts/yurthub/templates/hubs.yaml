# It has no status subresource, so that a hub creates and fills its object with one request.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
{{ include "yurthub.metadata" (list . "hubs.yurthub.io" "") }}
spec:
  group: yurthub.io
  scope: Cluster
  names: {kind: Hub, listKind: HubList, plural: hubs, singular: hub}
  versions:
    - name: v1alpha1
      served: true
      storage: true
      schema:
        openAPIV3Schema:
          description: What the hub of the Node with the same name reports. Only that node may write it.
          type: object
          properties:
            status:
              type: object
              properties:
                absentNodes:
                  description: The hub's answers about the nodes of its pool that the manager asks about.
                  type: array
                  maxItems: 256
                  x-kubernetes-list-type: atomic
                  items:
                    type: object
                    required: [node, absentSince, finding, observedAt]
                    properties:
                      node: {type: string, maxLength: 253}
                      absentSince:
                        description: When that node was tainted. It tells this absence from earlier ones.
                        type: string
                        format: date-time
                        maxLength: 40
                      finding:
                        description: Heard, Silent, SilentWithoutCoordinator, or Awaited while it may be booting.
                        type: string
                        maxLength: 63
                      observedAt:
                        description: When the hub found that, by the cloud's clock.
                        type: string
                        format: date-time
                        maxLength: 40
                      lastHeardAt:
                        description: When the hub last heard a silent node, if it has since its own start.
                        type: string
                        format: date-time
                        maxLength: 40
{{- /* RBAC cannot hold a node to its own Hub. Without the policy, nodes get no right, and all pods are kept. */}}
{{- if and .Values.autonomy.enabled (.Capabilities.APIVersions.Has "admissionregistration.k8s.io/v1/ValidatingAdmissionPolicy") }}
{{- $nodes := dict "kind" "Group" "apiGroup" "rbac.authorization.k8s.io" "name" "system:nodes" }}
{{ include "yurthub.grant" (list . "yurthub-nodes-hubs" "" $nodes) }}
  - {apiGroups: [yurthub.io], resources: [hubs], verbs: [create, patch]}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
{{ include "yurthub.metadata" (list . "yurthub-nodes-hubs" "") }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [yurthub.io], apiVersions: ["*"], operations: [CREATE, UPDATE], resources: [hubs, hubs/status]}
  matchConditions:
    - name: a-node
      expression: '"system:nodes" in request.userInfo.groups'
  validations:
    - message: a node may write only the Hub that has its name
      reason: Forbidden
      expression: request.userInfo.username == "system:node:" + object.metadata.name
    - message: a node's Hub may be owned only by its Node
      reason: Forbidden
      expression: >-
        object.metadata.?ownerReferences.orValue([]).all(owner,
          owner.apiVersion == "v1" && owner.kind == "Node" && owner.name == object.metadata.name)
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
{{ include "yurthub.metadata" (list . "yurthub-nodes-hubs" "") }}
spec:
  policyName: yurthub-nodes-hubs
  validationActions: [Deny]
{{- end }}
