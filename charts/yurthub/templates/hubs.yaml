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
      additionalPrinterColumns:
        - {name: Pool, type: string, jsonPath: .status.pool}
        - {name: Role, type: string, jsonPath: .status.role}
        - {name: Health, type: string, jsonPath: .status.health}
        - {name: Offline-Ready, type: boolean, jsonPath: .status.offlineReady}
        - {name: Release, type: string, jsonPath: .status.release}
        - {name: Settings, type: string, jsonPath: .status.settings.state}
        - {name: Link-Month, type: string, jsonPath: .status.summary.linkThisMonth}
        - {name: Link-Today, type: string, jsonPath: .status.summary.linkToday, priority: 1}
        - {name: Saved-Month, type: string, jsonPath: .status.summary.savedThisMonth, priority: 1}
        - {name: Last-Outage, type: string, jsonPath: .status.summary.lastOutage, priority: 1}
        - {name: Upgrade, type: string, jsonPath: .status.installation.upgrade.state, priority: 1}
        - {name: Reported, type: date, jsonPath: .status.reportedAt, priority: 1}
        - {name: Problem, type: string, jsonPath: .status.summary.problem}
      schema:
        openAPIV3Schema:
          description: What the hub of the Node with the same name reports. Only that node may write it.
          type: object
          properties:
            status:
              type: object
              properties:
                pool: {description: The pool that the hub takes itself to be in., type: string, maxLength: 253}
                release: {type: string, maxLength: 63}
                role: {description: "leader, follower or standalone.", type: string, maxLength: 63}
                health:
                  description: healthy, degraded or offline. The manager sets offline while kubelet does not renew its Lease.
                  type: string
                  maxLength: 63
                problems:
                  description: Why the hub is degraded, as `yurthub health` says. Causes come before their effects.
                  type: array
                  maxItems: 10
                  x-kubernetes-list-type: atomic
                  items: {type: string, maxLength: 400}
                offlineReady:
                  description: Whether `yurthub doctor --offline-ready` finds no fault. Absent while that is not known.
                  type: boolean
                failedChecks:
                  description: The faults that it finds.
                  type: array
                  maxItems: 10
                  x-kubernetes-list-type: atomic
                  items:
                    type: object
                    required: [check, message]
                    properties:
                      check: {type: string, maxLength: 63}
                      message: {type: string, maxLength: 400}
                certificates:
                  description: When each certificate in use ends.
                  type: object
                  maxProperties: 8
                  x-kubernetes-map-type: atomic
                  additionalProperties: {type: string, format: date-time, maxLength: 40}
                lastOutage:
                  description: The last time for which the running hub did not reach the cloud.
                  type: object
                  x-kubernetes-map-type: atomic
                  required: [endedAt, seconds]
                  properties:
                    endedAt: {type: string, format: date-time, maxLength: 40}
                    seconds: {type: integer, format: int64, minimum: 0}
                linkBytes:
                  description: The IP bytes of the hub's connections across the link, both ways, and what sharing saved.
                  type: object
                  x-kubernetes-map-type: atomic
                  required: [day, today, thisMonth, savedToday, savedThisMonth]
                  properties:
                    day: {description: The day in UTC that the counts refer to., type: string, format: date, maxLength: 10}
                    today: {type: integer, format: int64, minimum: 0}
                    thisMonth: {type: integer, format: int64, minimum: 0}
                    savedToday: {type: integer, format: int64, minimum: 0}
                    savedThisMonth: {type: integer, format: int64, minimum: 0}
                settings:
                  description: What has become of the last revision of the pool's settings that the hub has taken up.
                  type: object
                  x-kubernetes-map-type: atomic
                  required: [revision, state]
                  properties:
                    revision: {type: string, maxLength: 63}
                    state: {description: "Applying, Applied, Refused or Undone.", type: string, maxLength: 63}
                    message: {type: string, maxLength: 400}
                installation:
                  description: The bundle that the hub runs from. Absent unless `yurthub install` has set it up.
                  type: object
                  x-kubernetes-map-type: atomic
                  required: [bundle, startedAt]
                  properties:
                    bundle: {description: The release's number and a digest of its files., type: string, maxLength: 253}
                    startedAt: {description: By the node's clock., type: string, format: date-time, maxLength: 40}
                    image: {description: "The image that it came in, if the cloud sent it.", type: string, maxLength: 400}
                    upgrade:
                      description: What has become of the last release that the cloud sent.
                      type: object
                      required: [image, attempt, state]
                      properties:
                        image: {type: string, maxLength: 400}
                        attempt: {type: string, maxLength: 63}
                        retry: {type: string, maxLength: 63}
                        state:
                          description: Installing, Installed, RolledBack, Refused or Interrupted.
                          type: string
                          maxLength: 63
                        message: {type: string, maxLength: 400}
                summary:
                  description: Other fields in words, for the columns of `kubectl get`. Scripts should not rely on it.
                  type: object
                  properties:
                    problem: {type: string, maxLength: 400}
                    linkToday: {type: string, maxLength: 63}
                    linkThisMonth: {type: string, maxLength: 63}
                    savedThisMonth: {type: string, maxLength: 63}
                    lastOutage: {type: string, maxLength: 63}
                reportedAt:
                  description: When the hub last reported, by the cloud's clock. With no news, that is every two hours.
                  type: string
                  format: date-time
                  maxLength: 40
                conditions:
                  description: Running, OfflineReady and SettingsApplied from the hub, and Online from the manager.
                  type: array
                  maxItems: 8
                  x-kubernetes-list-type: map
                  x-kubernetes-list-map-keys: [type]
                  items:
                    type: object
                    x-kubernetes-map-type: atomic
                    required: [type, status, reason, lastTransitionTime]
                    properties:
                      type: {type: string, maxLength: 63}
                      status: {type: string, enum: ["True", "False", Unknown]}
                      reason: {type: string, maxLength: 63}
                      message: {type: string, maxLength: 400}
                      lastTransitionTime: {type: string, format: date-time, maxLength: 40}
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
{{- /* RBAC cannot hold a node to its own Hub. Without the policy, nodes get no right: no hub reports, and all pods are kept. */}}
{{- if .Capabilities.APIVersions.Has "admissionregistration.k8s.io/v1/ValidatingAdmissionPolicy" }}
{{- $nodes := dict "kind" "Group" "apiGroup" "rbac.authorization.k8s.io" "name" "system:nodes" }}
{{ include "yurthub.grant" (list . "yurthub-nodes-hubs" "" $nodes) }}
  - {apiGroups: [yurthub.io], resources: [hubs], verbs: [create, patch, delete]}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
{{ include "yurthub.metadata" (list . "yurthub-nodes-hubs" "") }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [yurthub.io], apiVersions: ["*"], operations: [CREATE, UPDATE, DELETE], resources: [hubs, hubs/status]}
  matchConditions:
    - name: a-node
      expression: '"system:nodes" in request.userInfo.groups'
  validations:
    - message: a node may write only the Hub that has its name
      reason: Forbidden
      expression: >-
        request.userInfo.username == "system:node:" + (object == null ? oldObject : object).metadata.name
    - message: a node's Hub may be owned only by its Node
      reason: Forbidden
      expression: >-
        object == null || object.metadata.?ownerReferences.orValue([]).all(owner,
          owner.apiVersion == "v1" && owner.kind == "Node" && owner.name == object.metadata.name)
    - message: a node may not add a finalizer to its Hub
      reason: Forbidden
      expression: >-
        object == null || object.metadata.?finalizers.orValue([]).all(each,
          oldObject != null && each in oldObject.metadata.?finalizers.orValue([]))
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
{{ include "yurthub.metadata" (list . "yurthub-nodes-hubs" "") }}
spec:
  policyName: yurthub-nodes-hubs
  validationActions: [Deny]
{{- end }}
