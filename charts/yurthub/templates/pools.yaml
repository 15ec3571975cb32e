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
        - {name: Upgrade, type: string, jsonPath: .status.summary.upgrade}
        - {name: Settings, type: string, jsonPath: .status.summary.settings}
        - {name: Link-Month, type: string, jsonPath: .status.summary.linkThisMonth}
        - {name: Saved-Month, type: string, jsonPath: .status.summary.savedThisMonth, priority: 1}
        - {name: Revision, type: string, jsonPath: .status.settings.revision, priority: 1}
        - {name: Wave, type: string, jsonPath: .status.summary.wave, priority: 1}
        - {name: Window, type: string, jsonPath: .status.summary.window, priority: 1}
        - {name: Problem, type: string, jsonPath: .status.summary.problem}
      schema:
        openAPIV3Schema:
          description: >-
            The nodes whose label node-restriction.kubernetes.io/nodepool has this name. The manager creates it with
            the first of them, and deletes it with the last unless it has a spec or a wave. Its label
            yurthub.io/wave, which is canary, hold or a number from 1 to 999, gives its place in rollouts.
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
                release:
                  description: >-
                    The release for the pool's hubs, over the chart's upgrades.release: the upgrade image, as
                    NAME@sha256:DIGEST. It has no effect without the chart's upgrades.enabled.
                  type: string
                  maxLength: 372
                  x-kubernetes-validations:
                    - rule: self.matches(r'^[-A-Za-z0-9._:/\[\]]+@sha256:[0-9a-f]{64}$')
                      message: >-
                        must be pinned by digest, as NAME@sha256:DIGEST, because a tag can come to mean other code
                        than the canary has tried
                window:
                  description: When a rollout may begin to change a node. Images are brought at any time.
                  type: object
                  required: [start, end, timeZone]
                  properties:
                    days:
                      description: The days on which it opens. By default, all.
                      type: array
                      minItems: 1
                      x-kubernetes-list-type: set
                      items: {type: string, enum: [Mon, Tue, Wed, Thu, Fri, Sat, Sun]}
                    start: {description: "As 22:30.", type: string, pattern: "^([01][0-9]|2[0-3]):[0-5][0-9]$"}
                    end:
                      description: If it is not later than start, it is on the next day.
                      type: string
                      pattern: "^([01][0-9]|2[0-3]):[0-5][0-9]$"
                    timeZone: {description: "As Europe/Berlin.", type: string, maxLength: 63}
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
                upgrade:
                  description: The release that its hubs should have. Absent if it has none.
                  type: object
                  properties:
                    image: {type: string}
                    nodesInstalled: {description: Nodes whose hub reports that it runs that release., type: integer}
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
                    upgrade: {type: string}
                    wave: {type: string}
                    window: {type: string}
                    settings: {type: string}
                    linkThisMonth: {type: string}
                    savedThisMonth: {type: string}
                    problem: {type: string}
                conditions:
                  description: >-
                    Online, Healthy, OfflineReady and SettingsApplied. With a release, ReleaseInstalled. With a wave
                    or a window, WaveAndWindowValid.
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
