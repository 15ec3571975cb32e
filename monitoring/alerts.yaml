# Prometheus alert rules. They expect the scrape jobs yurthub, pool-coordinator and nfd-agent: see docs/operate.md.
groups:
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
