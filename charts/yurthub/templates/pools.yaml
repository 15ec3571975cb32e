apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
{{ include "yurthub.metadata" (list . "pools.yurthub.io" "") }}
spec:
  group: yurthub.io
  scope: Cluster
  names: {kind: Pool, listKind: PoolList, plural: pools, singular: pool}
  versions:
    - name: v1alpha1
      served: true
      storage: true
      subresources: {status: {}}
      additionalPrinterColumns:
        - {name: Nodes, type: integer, jsonPath: .status.nodes}
        - {name: Online, type: integer, jsonPath: .status.nodesOnline}
        - {name: Offline-Ready, type: integer, jsonPath: .status.nodesOfflineReady}
        - {name: Leader, type: string, jsonPath: .status.leader}
        - {name: Release, type: string, jsonPath: .status.summary.release}
        - {name: Settings, type: string, jsonPath: .status.summary.settings}
        - {name: Link-Month, type: string, jsonPath: .status.summary.linkThisMonth}
        - {name: Saved-Month, type: string, jsonPath: .status.summary.savedThisMonth, priority: 1}
        - {name: Revision, type: string, jsonPath: .status.settings.revision, priority: 1}
        - {name: Problem, type: string, jsonPath: .status.summary.problem}
      schema:
        openAPIV3Schema:
          description: >-
            The nodes whose label node-restriction.kubernetes.io/nodepool has this name. The manager creates it with
            the first of them, and deletes it with the last unless it has a spec.
          type: object
          properties:
            spec:
              type: object
              properties:
                settings:
                  description: >-
                    Settings for the pool's hubs, over the chart's pools.settings, with the keys of the hub's
                    configuration file. Hubs take them one at a time, and refuse what is invalid. At most 16 KiB.
                  type: object
                  maxProperties: 100
                  x-kubernetes-preserve-unknown-fields: true
            status:
              type: object
              properties:
                observedGeneration: {description: The generation that the status is about., type: integer, format: int64}
                nodes: {type: integer}
                nodesOnline: {description: Nodes that the cloud hears and whose hub is not offline., type: integer}
                nodesOfflineReady: {description: Nodes whose hub last reported offlineReady., type: integer}
                leader: {description: The online node whose hub leads the pool. Empty if there is none., type: string}
                releases:
                  description: Up to five of the releases that its hubs report.
                  type: array
                  x-kubernetes-list-type: atomic
                  items: {type: string}
                settings:
                  description: The settings that are being rolled out, or have been. Absent if the pool has none.
                  type: object
                  properties:
                    revision: {description: As in the status.settings of a Hub., type: string}
                    nodesApplied: {type: integer}
                linkBytes:
                  description: The sums of its hubs' counts. Small changes are written only every two hours.
                  type: object
                  required: [thisMonth, savedThisMonth, countedAt]
                  properties:
                    thisMonth: {type: integer, format: int64}
                    savedThisMonth: {type: integer, format: int64}
                    countedAt: {type: string, format: date-time}
                summary:
                  description: Other fields in words, for the columns of `kubectl get`. Scripts should not rely on it.
                  type: object
                  properties:
                    release: {type: string}
                    settings: {type: string}
                    linkThisMonth: {type: string}
                    savedThisMonth: {type: string}
                    problem: {type: string}
                conditions:
                  description: Online, Healthy, OfflineReady and SettingsApplied.
                  type: array
                  x-kubernetes-list-type: map
                  x-kubernetes-list-map-keys: [type]
                  items:
                    type: object
                    required: [type, status, reason, lastTransitionTime]
                    properties:
                      type: {type: string}
                      status: {type: string, enum: ["True", "False", Unknown]}
                      reason: {type: string}
                      message: {type: string}
                      lastTransitionTime: {type: string, format: date-time}
