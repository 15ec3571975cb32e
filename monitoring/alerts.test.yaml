# For `promtool test rules`. Each test has a series that must alert and others that must not.
rule_files: [alerts.yaml]
evaluation_interval: 1m
tests:
  - name: a hub that is down, and not one that restarts once
    interval: 1m
    input_series:
      - {series: 'up{job="yurthub",instance="a"}', values: 1 0x5}
      - {series: 'up{job="yurthub",instance="b"}', values: 1 1 1 0 0 1}
      - {series: 'up{job="other",instance="c"}', values: 0x5}
    alert_rule_test:
      - {eval_time: 2m, alertname: YurthubDown}
      - eval_time: 4m
        alertname: YurthubDown
        exp_alerts:
          - exp_labels: {severity: critical, job: yurthub, instance: a}
            exp_annotations:
              summary: The hub at a does not answer, and its kubelet depends on it.
              action: Run `yurthub doctor` and `journalctl -u yurthub` on the node.

  - name: repeated restarts, and not an upgrade that is rolled back
    interval: 1m
    input_series:
      - {series: 'process_start_time_seconds{job="yurthub",instance="a"}', values: 1 2 3 4 4}
      - {series: 'process_start_time_seconds{job="yurthub",instance="b"}', values: 1 2 3 3 3}
    alert_rule_test:
      - eval_time: 4m
        alertname: YurthubRestarting
        exp_alerts:
          - exp_labels: {severity: warning, job: yurthub, instance: a}
            exp_annotations:
              summary: The hub at a has restarted 3 times in 30 minutes.
              action: Look for the watchdog or the OOM killer in `journalctl -u yurthub`.

  - name: an outage is one alert, and failures with the link up are others
    interval: 1m
    input_series:
      - {series: 'yurthub_cloud_healthy{instance="offline"}', values: 0x20}
      - {series: 'yurthub_requests_total{instance="offline",code="503"}', values: 0+10x20}
      - {series: 'yurthub_mirror_live{instance="offline",resource="/v1/services",source="cloud"}', values: 0x20}
      - {series: 'yurthub_cloud_healthy{instance="sick"}', values: 1x20}
      - {series: 'yurthub_requests_total{instance="sick",code="503"}', values: 0+10x20}
      - {series: 'yurthub_requests_total{instance="sick",code="200"}', values: 0+30x20}
      - {series: 'yurthub_mirror_live{instance="sick",resource="/v1/services",source="cloud"}', values: 0x20}
      - {series: 'yurthub_cloud_healthy{instance="well"}', values: 1x20}
      - {series: 'yurthub_requests_total{instance="well",code="404"}', values: 0+10x20}
      - {series: 'yurthub_requests_total{instance="well",code="500"}', values: 0+1x20}
      - {series: 'yurthub_mirror_live{instance="well",resource="/v1/services",source="cloud"}', values: 1x20}
    alert_rule_test:
      - {eval_time: 9m, alertname: YurthubCloudUnreachable}
      - eval_time: 15m
        alertname: YurthubCloudUnreachable
        exp_alerts:
          - exp_labels: {severity: warning, instance: offline}
            exp_annotations:
              summary: The hub at offline cannot reach the cloud, and serves from its cache.
              action: Run `yurthub doctor` on the node.
      - eval_time: 15m
        alertname: YurthubRequestsFailing
        exp_alerts:
          - exp_labels: {severity: warning, instance: sick}
            exp_annotations:
              summary: 25% of requests at sick fail, with the link up.
              action: See on the dashboard whether the hub or the cloud answers them.
      - eval_time: 15m
        alertname: YurthubMirrorStale
        exp_alerts:
          - exp_labels: {severity: warning, instance: sick, resource: /v1/services}
            exp_annotations:
              summary: Changes to /v1/services do not reach sick, with the link up.
              action: Run `yurthub status` on the node.

  - name: a cache with a problem
    interval: 1m
    input_series:
      - {series: 'yurthub_cache_healthy{instance="a"}', values: 0x12}
      - {series: 'yurthub_cache_healthy{instance="b"}', values: 1x12}
    alert_rule_test:
      - eval_time: 11m
        alertname: YurthubCacheUnhealthy
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations:
              summary: The node at a may not get its pods back after a reboot without the cloud.
              action: Run `yurthub health` on the node.

  - name: a certificate that runs out, and not one that is short-lived or has long to go
    interval: 5m
    input_series:
      - {series: 'yurthub_certificate_expiry_timestamp_seconds{instance="a",certificate="node"}', values: 97200x340}
      - series: 'yurthub_certificate_expiry_timestamp_seconds{instance="b",certificate="node"}'
        values: 600+300x340
      - {series: 'yurthub_certificate_expiry_timestamp_seconds{instance="c",certificate="node"}', values: 9000000x340}
    alert_rule_test:
      - eval_time: 26h
        alertname: YurthubCertificateNotRenewed
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, certificate: node}
            exp_annotations:
              summary: The node certificate at a has less than a week left.
              action: Look for pending or denied requests in `kubectl get csr`.
      - {eval_time: 26h, alertname: YurthubCertificateExpired}
      - eval_time: 28h
        alertname: YurthubCertificateExpired
        exp_alerts:
          - exp_labels: {severity: critical, instance: a, certificate: node}
            exp_annotations:
              summary: The node certificate at a has expired.
              action: Run `yurthub doctor` on the node.

  - name: a lost coordinator, and not a hub that runs alone
    interval: 1m
    input_series:
      - {series: 'yurthub_coordinator_healthy{instance="a"}', values: 1 0x15}
      - {series: 'yurthub_coordinator_healthy{instance="alone"}', values: 0x15}
    alert_rule_test:
      - eval_time: 12m
        alertname: YurthubCoordinatorUnreachable
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations:
              summary: The hub at a has lost its coordinator, and uses the link by itself.
              action: Check the coordinator and the site's LAN.

  - name: a pool with no leader, and not an unused standby
    interval: 1m
    input_series:
      - {series: 'pool_coordinator_has_leader{instance="first"}', values: 0x12}
      - {series: 'pool_coordinator_members{instance="first"}', values: 3x12}
      - {series: 'pool_coordinator_has_leader{instance="standby"}', values: 0x12}
      - {series: 'pool_coordinator_members{instance="standby"}', values: 0x12}
    alert_rule_test:
      - eval_time: 11m
        alertname: PoolHasNoLeader
        exp_alerts:
          - exp_labels: {severity: warning, instance: first}
            exp_annotations:
              summary: No hub leads the pool of first.
              action: A leader needs the cloud. Run `yurthub status` on a member.

  - name: nfd-agent's lasting problems, and not a passing one
    interval: 1m
    input_series:
      - {series: 'nfd_agent_problems{instance="a"}', values: 2x20}
      - {series: 'nfd_agent_problems{instance="b"}', values: 0x12 1x8}
    alert_rule_test:
      - eval_time: 16m
        alertname: NfdAgentHasProblems
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations:
              summary: nfd-agent at a has problems, so labels may be out of date.
              action: Read its /v1/status or its log.

  - name: a pods' port that has stopped, and not one that was never wanted
    interval: 1m
    input_series:
      - {series: 'yurthub_pods_port_serving{instance="a"}', values: 1 0x15}
      - {series: 'yurthub_pods_port_serving{instance="b"}', values: 0x16}
    alert_rule_test:
      - eval_time: 15m
        alertname: YurthubPodsPortDown
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations:
              summary: Pods cannot reach the hub at a.
              action: See podsPort in `yurthub status -o json` on the node.

  - name: a site that is offline is one alert, and a stopped hub in another site is its own
    interval: 1m
    input_series:
      - {series: 'yurthub_fleet_pool_nodes_online{pool="depot"}', values: 0x70}
      - {series: 'yurthub_fleet_hub_online{pool="depot",hub="d1"}', values: 0x70}
      - {series: 'yurthub_fleet_hub_online{pool="depot",hub="d2"}', values: 0x70}
      - {series: 'yurthub_fleet_hub_healthy{pool="depot",hub="d1"}', values: 0x70}
      - {series: 'yurthub_fleet_hub_offline_ready{pool="depot",hub="d1"}', values: 0x70}
      - {series: 'yurthub_fleet_hub_wrong_pool{pool="depot",hub="d1"}', values: 1x70}
      - {series: 'yurthub_fleet_hub_not_reporting{pool="depot",hub="d2"}', values: 1x70}
      - {series: 'yurthub_fleet_pool_nodes_online{pool="shop"}', values: 1x70}
      - {series: 'yurthub_fleet_hub_online{pool="shop",hub="stopped"}', values: 0x70}
      - {series: 'yurthub_fleet_hub_online{pool="shop",hub="rebooted"}', values: 1 1 1 0 0 0 1x64}
    alert_rule_test:
      - {eval_time: 4m, alertname: YurthubSiteOffline}
      - eval_time: 5m
        alertname: YurthubSiteOffline
        exp_alerts:
          - exp_labels: {severity: critical, pool: depot}
            exp_annotations:
              summary: No node of pool depot is online.
              action: Check the site's link and power.
      - eval_time: 5m
        alertname: YurthubHubOffline
        exp_alerts:
          - exp_labels: {severity: warning, pool: shop, hub: stopped}
            exp_annotations:
              summary: The hub of stopped is offline.
              action: See why in `kubectl get hubs.yurthub.io`.
      - {eval_time: 65m, alertname: YurthubHubDegraded}
      - {eval_time: 65m, alertname: YurthubNotOfflineReady}
      - {eval_time: 65m, alertname: YurthubHubInWrongPool}
      - {eval_time: 65m, alertname: YurthubHubsNotReporting}

  - name: an alert neither ends nor doubles when another manager takes over
    interval: 30s
    input_series:
      - {series: 'yurthub_fleet_pool_nodes_online{pool="depot",instance="first"}', values: 0x13 stale}
      - {series: 'yurthub_fleet_pool_nodes_online{pool="depot",instance="second"}', values: _x15 0x20}
      - {series: 'yurthub_fleet_hubs{instance="first"}', values: 2x13 stale}
      - {series: 'yurthub_fleet_hubs{instance="second"}', values: _x15 2x20}
    alert_rule_test:
      - eval_time: 7m
        alertname: YurthubSiteOffline
        exp_alerts:
          - exp_labels: {severity: critical, pool: depot}
            exp_annotations:
              summary: No node of pool depot is online.
              action: Check the site's link and power.
      - eval_time: 8m
        alertname: YurthubSiteOffline
        exp_alerts:
          - exp_labels: {severity: critical, pool: depot}
            exp_annotations:
              summary: No node of pool depot is online.
              action: Check the site's link and power.
      - {eval_time: 11m, alertname: YurthubManagerAbsent}

  - name: a full disk, a wrong pool and a node that is not offline-ready, and not a pool made by hand
    interval: 1m
    input_series:
      - {series: 'yurthub_fleet_hub_online{pool="shop",hub="full"}', values: 1x12}
      - {series: 'yurthub_fleet_hub_online{pool="shop",hub="stray"}', values: 1x12}
      - {series: 'yurthub_fleet_hub_online{pool="shop",hub="unready"}', values: 1x12}
      - {series: 'yurthub_fleet_hub_healthy{pool="shop",hub="full"}', values: 0x12}
      - {series: 'yurthub_fleet_hub_healthy{pool="shop",hub="stray"}', values: 0x12}
      - {series: 'yurthub_fleet_hub_healthy{pool="shop",hub="unready"}', values: 1x12}
      - {series: 'yurthub_fleet_hub_wrong_pool{pool="shop",hub="stray"}', values: 1x12}
      - {series: 'yurthub_fleet_hub_offline_ready{pool="shop",hub="stray"}', values: 1x12}
      - {series: 'yurthub_fleet_hub_offline_ready{pool="shop",hub="unready"}', values: 0x12}
      - {series: 'yurthub_fleet_hub_online{hub="by-hand"}', values: 1x12}
      - {series: 'yurthub_fleet_hub_wrong_pool{hub="by-hand"}', values: 1x12}
    alert_rule_test:
      - eval_time: 5m
        alertname: YurthubHubDegraded
        exp_alerts:
          - exp_labels: {severity: warning, pool: shop, hub: full}
            exp_annotations:
              summary: The hub of full has a problem.
              action: See which in `kubectl get hubs.yurthub.io`.
          - exp_labels: {severity: warning, pool: shop, hub: stray}
            exp_annotations:
              summary: The hub of stray has a problem.
              action: See which in `kubectl get hubs.yurthub.io`.
      - eval_time: 5m
        alertname: YurthubHubInWrongPool
        exp_alerts:
          - exp_labels: {severity: warning, pool: shop, hub: stray}
            exp_annotations:
              summary: The hub of stray is not in pool shop, although its Node is.
              action: Correct the Node's label, or the hub's nodepool-name.
      - eval_time: 10m
        alertname: YurthubNotOfflineReady
        exp_alerts:
          - exp_labels: {severity: warning, pool: shop, hub: unready}
            exp_annotations:
              summary: unready would not get through an outage.
              action: See its failed checks in `kubectl describe hubs.yurthub.io`.

  - name: a reported certificate that runs out, and not one that is short-lived or has long to go
    interval: 1m
    input_series:
      - {series: 'yurthub_fleet_hub_online{pool="shop",hub="a"}', values: 1x1560}
      - {series: 'yurthub_fleet_hub_online{pool="shop",hub="b"}', values: 1x1560}
      - {series: 'yurthub_fleet_hub_online{pool="shop",hub="c"}', values: 1x1560}
      - {series: 'yurthub_fleet_hub_certificate_expiry_timestamp_seconds{pool="shop",hub="a",certificate="node"}', values: 200000x1560}
      - {series: 'yurthub_fleet_hub_certificate_expiry_timestamp_seconds{pool="shop",hub="b",certificate="node"}', values: 600+60x1560}
      - {series: 'yurthub_fleet_hub_certificate_expiry_timestamp_seconds{pool="shop",hub="c",certificate="node"}', values: 9000000x1560}
    alert_rule_test:
      - eval_time: 26h
        alertname: YurthubCertificateEnding
        exp_alerts:
          - exp_labels: {severity: warning, pool: shop, hub: a, certificate: node}
            exp_annotations:
              summary: The node certificate of a has less than a week left.
              action: Look for pending or denied requests in `kubectl get csr`.

  - name: settings that have stopped, and not those that wait or restart a hub
    interval: 1m
    input_series:
      - {series: 'yurthub_fleet_pool_settings{pool="shop",reason="Undone"}', values: 1x6}
      - {series: 'yurthub_fleet_pool_settings{pool="depot",reason="WaitingForNodes"}', values: 1x6}
      - {series: 'yurthub_fleet_pool_settings{pool="kiosk",reason="ApplyingOffline"}', values: 1 1 stale}
    alert_rule_test:
      - eval_time: 5m
        alertname: YurthubSettingsStopped
        exp_alerts:
          - exp_labels: {severity: warning, pool: shop, reason: Undone}
            exp_annotations:
              summary: "The settings of pool shop have stopped rolling out: Undone."
              action: Read the condition SettingsApplied in `kubectl describe pools.yurthub.io`.

  - name: a rollout that has stopped, and not one that waits for a site or had a pull fail once
    interval: 1m
    input_series:
      - {series: 'yurthub_rollout_info{kind="DaemonSet",rollout="default/stock",reason="Stopped"}', values: 1x11}
      - {series: 'yurthub_rollout_info{kind="Release",rollout="0123456789ab",reason="WaitingForNodes"}', values: 1x11}
      - {series: 'yurthub_rollout_info{kind="DaemonSet",rollout="default/till",reason="ImageNotPulled"}', values: 1 1 stale}
    alert_rule_test:
      - eval_time: 10m
        alertname: YurthubRolloutStopped
        exp_alerts:
          - exp_labels: {severity: warning, kind: DaemonSet, rollout: default/stock, reason: Stopped}
            exp_annotations:
              summary: "The rollout of DaemonSet default/stock does not get on: Stopped."
              action: See why in `kubectl describe daemonset`, or for a release in `kubectl get pools.yurthub.io`.

  - name: old hubs and nodes with no report, once for each pool
    interval: 1m
    input_series:
      - {series: 'yurthub_fleet_hub_old_release{pool="shop",hub="a"}', values: 1x1450}
      - {series: 'yurthub_fleet_hub_old_release{pool="shop",hub="b"}', values: 1x1450}
      - {series: 'yurthub_fleet_hub_old_release{pool="depot",hub="upgraded"}', values: 1x600}
      - {series: 'yurthub_fleet_hub_not_reporting{pool="shop",hub="c"}', values: 1x70}
      - {series: 'yurthub_fleet_hub_online{pool="shop",hub="c"}', values: 1x70}
    alert_rule_test:
      - eval_time: 1h
        alertname: YurthubHubsNotReporting
        exp_alerts:
          - exp_labels: {severity: warning, pool: shop}
            exp_annotations:
              summary: "Pool shop has nodes with no report: 1."
              action: Install the hub on them, or upgrade it.
      - eval_time: 24h
        alertname: YurthubOldRelease
        exp_alerts:
          - exp_labels: {severity: warning, pool: shop}
            exp_annotations:
              summary: "Pool shop has hubs that are older than the manager: 2."
              action: Upgrade them.

  - name: a manager that has gone, also where hubs are scraped too
    interval: 1m
    input_series:
      - {series: 'yurthub_fleet_hubs{instance="first"}', values: 2 2 stale}
      - {series: 'up{job="yurthub",instance="a"}', values: 1x10}
    alert_rule_test:
      - {eval_time: 4m, alertname: YurthubManagerAbsent}
      - eval_time: 8m
        alertname: YurthubManagerAbsent
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: No manager exports the fleet, so no other alert about it can fire.
              action: Check the manager's pods, and that Prometheus scrapes each of them.

  - name: a manager that was never scraped
    interval: 1m
    input_series:
      - {series: 'up{job="other"}', values: 1x10}
    alert_rule_test:
      - eval_time: 5m
        alertname: YurthubManagerAbsent
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: No manager exports the fleet, so no other alert about it can fire.
              action: Check the manager's pods, and that Prometheus scrapes each of them.

  - name: a site's Prometheus does not miss the manager
    interval: 1m
    input_series:
      - {series: 'up{job="yurthub",instance="a"}', values: 1x10}
    alert_rule_test:
      - {eval_time: 8m, alertname: YurthubManagerAbsent}
