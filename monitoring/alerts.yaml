# Prometheus alert rules: see docs/monitoring.md. The first group needs only the manager's metrics, under any job's name.
# The others expect the scrape jobs yurthub, pool-coordinator and nfd-agent.
groups:
  # Only the leading manager exports the fleet. `max by` drops its address, and `last_over_time` bridges a failover.
  - name: yurthub-fleet
    rules:
      # A Prometheus that has other jobs of ours and has not seen a manager for a week is taken to be a site's.
      - alert: YurthubManagerAbsent
        expr: |
          absent(last_over_time(yurthub_fleet_hubs[2m]))
          unless on () (up{job=~"yurthub|pool-coordinator|nfd-agent"} unless on () last_over_time(yurthub_fleet_hubs[7d]))
        for: 3m
        labels: {severity: critical}
        annotations:
          summary: No manager exports the fleet, so no other alert about it can fire.
          action: Check the manager's pods, and that Prometheus scrapes each of them.
      - alert: YurthubSiteOffline
        expr: max by (pool) (last_over_time(yurthub_fleet_pool_nodes_online[2m])) == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "No node of pool {{ $labels.pool }} is online."
          action: Check the site's link and power.
      - alert: YurthubHubOffline
        expr: |
          max by (pool, hub) (last_over_time(yurthub_fleet_hub_online[2m])) == 0
          unless on (pool) max by (pool) (last_over_time(yurthub_fleet_pool_nodes_online[2m])) == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The hub of {{ $labels.hub }} is offline."
          action: See why in `kubectl get hubs.yurthub.io`.
      - alert: YurthubHubDegraded
        expr: |
          max by (pool, hub) (last_over_time(yurthub_fleet_hub_healthy[2m])) == 0
          and max by (pool, hub) (last_over_time(yurthub_fleet_hub_online[2m])) == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The hub of {{ $labels.hub }} has a problem."
          action: See which in `kubectl get hubs.yurthub.io`.
      # A hub whose Node has no pool's label may be in a pool that was set up by hand.
      - alert: YurthubHubInWrongPool
        expr: |
          max by (pool, hub) (last_over_time(yurthub_fleet_hub_wrong_pool{pool!=""}[2m])) == 1
          and max by (pool, hub) (last_over_time(yurthub_fleet_hub_online[2m])) == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The hub of {{ $labels.hub }} is not in pool {{ $labels.pool }}, although its Node is."
          action: Correct the Node's label, or the hub's nodepool-name.
      - alert: YurthubNotOfflineReady
        expr: |
          max by (pool, hub) (last_over_time(yurthub_fleet_hub_offline_ready[2m])) == 0
          and max by (pool, hub) (last_over_time(yurthub_fleet_hub_online[2m])) == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.hub }} would not get through an outage."
          action: See its failed checks in `kubectl describe hubs.yurthub.io`.
      # Certificates that are replaced every day are left out: they always have less than a week left.
      - alert: YurthubCertificateEnding
        expr: |
          max by (pool, hub, certificate) (last_over_time(yurthub_fleet_hub_certificate_expiry_timestamp_seconds[2m])) < time() + 7 * 86400
          and max by (pool, hub, certificate) (last_over_time(yurthub_fleet_hub_certificate_expiry_timestamp_seconds[2m]))
            == max by (pool, hub, certificate) (last_over_time(yurthub_fleet_hub_certificate_expiry_timestamp_seconds[2m] offset 1d))
          and on (pool, hub) max by (pool, hub) (last_over_time(yurthub_fleet_hub_online[2m])) == 1
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "The {{ $labels.certificate }} certificate of {{ $labels.hub }} has less than a week left."
          action: Look for pending or denied requests in `kubectl get csr`.
      - alert: YurthubSettingsStopped
        expr: |
          max by (pool, reason) (last_over_time(yurthub_fleet_pool_settings{reason=~"Refused|Undone|TooLarge|ApplyingOffline"}[2m]))
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The settings of pool {{ $labels.pool }} have stopped rolling out: {{ $labels.reason }}."
          action: Read the condition SettingsApplied in `kubectl describe pools.yurthub.io`.
      - alert: YurthubRolloutStopped
        expr: |
          max by (kind, rollout, reason) (last_over_time(yurthub_rollout_info{reason=~"Stopped|NodesSilent|ImageNotPulled|Invalid"}[2m]))
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The rollout of {{ $labels.kind }} {{ $labels.rollout }} does not get on: {{ $labels.reason }}."
          action: See why in `kubectl describe daemonset`, or for a release in `kubectl get pools.yurthub.io`.
      - alert: YurthubHubsNotReporting
        expr: |
          count by (pool) (
            max by (pool, hub) (last_over_time(yurthub_fleet_hub_not_reporting[2m]))
            and max by (pool, hub) (last_over_time(yurthub_fleet_hub_online[2m])) == 1
          )
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "Pool {{ $labels.pool }} has nodes with no report: {{ $value }}."
          action: Install the hub on them, or upgrade it.
      - alert: YurthubOldRelease
        expr: count by (pool) (max by (pool, hub) (last_over_time(yurthub_fleet_hub_old_release[2m])))
        for: 1d
        labels: {severity: warning}
        annotations:
          summary: "Pool {{ $labels.pool }} has hubs that are older than the manager: {{ $value }}."
          action: Upgrade them.

  - name: yurthub
    rules:
      - alert: YurthubDown
        expr: up{job="yurthub"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "The hub at {{ $labels.instance }} does not answer, and its kubelet depends on it."
          action: Run `yurthub doctor` and `journalctl -u yurthub` on the node.
      - alert: YurthubRestarting
        expr: changes(process_start_time_seconds{job="yurthub"}[30m]) >= 3
        labels: {severity: warning}
        annotations:
          summary: "The hub at {{ $labels.instance }} has restarted {{ $value }} times in 30 minutes."
          action: Look for the watchdog or the OOM killer in `journalctl -u yurthub`.
      - alert: YurthubCloudUnreachable
        expr: yurthub_cloud_healthy == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The hub at {{ $labels.instance }} cannot reach the cloud, and serves from its cache."
          action: Run `yurthub doctor` on the node.
      - alert: YurthubCacheUnhealthy
        expr: yurthub_cache_healthy == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The node at {{ $labels.instance }} may not get its pods back after a reboot without the cloud."
          action: Run `yurthub health` on the node.
      # Certificates that are replaced every day are left out: they always have less than a week left.
      - alert: YurthubCertificateNotRenewed
        expr: |
          yurthub_certificate_expiry_timestamp_seconds - time() < 7 * 86400
          and yurthub_certificate_expiry_timestamp_seconds == yurthub_certificate_expiry_timestamp_seconds offset 1d
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "The {{ $labels.certificate }} certificate at {{ $labels.instance }} has less than a week left."
          action: Look for pending or denied requests in `kubectl get csr`.
      - alert: YurthubCertificateExpired
        expr: yurthub_certificate_expiry_timestamp_seconds < time()
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "The {{ $labels.certificate }} certificate at {{ $labels.instance }} has expired."
          action: Run `yurthub doctor` on the node.
      - alert: YurthubRequestsFailing
        expr: |
          sum by (instance) (rate(yurthub_requests_total{code=~"5..|429"}[5m]))
            / sum by (instance) (rate(yurthub_requests_total[5m])) > 0.1
          and on (instance) yurthub_cloud_healthy == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of requests at {{ $labels.instance }} fail, with the link up."
          action: See on the dashboard whether the hub or the cloud answers them.
      - alert: YurthubMirrorStale
        expr: max by (instance, resource) (yurthub_mirror_live) == 0 and on (instance) yurthub_cloud_healthy == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Changes to {{ $labels.resource }} do not reach {{ $labels.instance }}, with the link up."
          action: Run `yurthub status` on the node.
      - alert: YurthubPodsPortDown
        expr: yurthub_pods_port_serving == 0 and max_over_time(yurthub_pods_port_serving[7d]) == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Pods cannot reach the hub at {{ $labels.instance }}."
          action: See podsPort in `yurthub status -o json` on the node.
      # A hub that has had no coordinator for a week is taken to run alone on purpose.
      - alert: YurthubCoordinatorUnreachable
        expr: yurthub_coordinator_healthy == 0 and max_over_time(yurthub_coordinator_healthy[7d]) == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The hub at {{ $labels.instance }} has lost its coordinator, and uses the link by itself."
          action: Check the coordinator and the site's LAN.

  - name: pool-coordinator
    rules:
      - alert: PoolHasNoLeader
        expr: pool_coordinator_has_leader == 0 and pool_coordinator_members > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "No hub leads the pool of {{ $labels.instance }}."
          action: A leader needs the cloud. Run `yurthub status` on a member.

  - name: nfd-agent
    rules:
      - alert: NfdAgentHasProblems
        expr: nfd_agent_problems > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "nfd-agent at {{ $labels.instance }} has problems, so labels may be out of date."
          action: Read its /v1/status or its log.
