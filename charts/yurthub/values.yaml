image:
  # Build it from the repository's Containerfile. None is published.
  repository: yurthub
  tag: "" # the chart's appVersion
  pullPolicy: IfNotPresent # with Always, a coordinator starts offline only while its node's hub has the image's record
imagePullSecrets: []

images:
  # The registries whose images a site shares, as HOST[:PORT], or http://HOST[:PORT] for plain HTTP. That of
  # image.repository is added, unless this list is empty.
  registries: [docker.io, registry.k8s.io, ghcr.io, quay.io, gcr.io, mcr.microsoft.com, public.ecr.aws]

join:
  # Tokens of these groups may join nodes. kubeadm's own group needs no entry.
  groups: ["system:bootstrappers:yurthub"]
  # Nodes may renew their certificates, as kubeadm also allows. Recovery and `organizations` do not heed false.
  allowRenewal: true
  # Shows the cluster's CA to anonymous callers, for a cluster that has no kube-public/cluster-info.
  publishCA: true
  # How long after its end a node's certificate still buys a new one. "0" turns that off, and takes from the
  # manager its right to approve nodes' certificates.
  recoveryWindow: 8760h
  # What --hub-cert-organizations may ask for, such as openyurt:tenant:NAMESPACE. Any node may have any of them.
  # With an entry here the manager may approve client certificates.
  organizations: []

podsPort:
  # What hubs may give as --dummy-if-ip.
  addresses: [169.254.2.1, "fd00::2:1"]
  # Adds the names of the `kubernetes` Service. Any node can then pose as the apiserver.
  kubernetesServiceNames: false
  clusterDomain: cluster.local

pools:
  # Also takes a node's pool from apps.openyurt.io/nodepool. A node can set that itself, and so enter any pool.
  trustOpenYurtLabel: false
  certificateLifetime: 8760h
  # A pool needs it to share Nodes, and the servicetopology filter to know which nodes are in the pool.
  nodesMayListNodes: true
  # Rules for resources that you make pool-scope, such as {apiGroups: [""], resources: [namespaces]}.
  # All nodes may then get, list and watch them.
  extraResources: []
  # Leases that each site serves for itself, online too, as NAMESPACE/NAME or NAMESPACE/*.
  siteLeases: []
  # Settings for the hubs of every pool, with the keys of the hub's configuration file, such as {log-level: debug}.
  # A Pool's spec.settings win over them. docs/fleet.md lists the keys that are allowed.
  settings: {}

autonomy:
  # Keeps the pods of a cut-off node from eviction. The manager may then read all pods and change their tolerations.
  # It also releases the pods of a node that half of its pool finds dead. Turn it off where yurt-manager does this.
  enabled: true
  # For how long, on a node of a pool that lacks the annotation node.openyurt.io/autonomy-duration. With "", not at all.
  poolDuration: 72h

rollouts:
  # Rolls out, in waves, each DaemonSet that has the annotation apps.openyurt.io/update-strategy. The manager may then
  # delete their pods, and create pods that only pull their images. Turn it off where yurt-manager does this.
  enabled: true
  # How long the first node, and then each wave, must run a new version before the next begins. Also for `upgrades`.
  soak: 5m
  # How long a new pod may take to become ready, before the rollout stops.
  readyDeadline: 10m

upgrades:
  # Upgrades hubs from the cloud. The manager, and whoever may write a Pool, can then run code as root on every node.
  enabled: false
  # The release for each Pool with no spec.release, as NAME@sha256:DIGEST.
  release: ""

dns:
  # Runs a copy of the cluster's CoreDNS on each node of a pool, so that names resolve without the cloud.
  enabled: true
  # By default that of the Deployment kube-system/coredns. Set it where Helm cannot look, as under `helm template`.
  image: ""

# The manager and the gateway run only on control-plane nodes, and on nodes with the label
# node-restriction.kubernetes.io/cloud=true. A nodeSelector chooses among those.
manager:
  replicas: 2
  port: 10271
  extraArgs: []
  nodeSelector: {}
  tolerations:
    - {key: node-role.kubernetes.io/control-plane, operator: Exists, effect: NoSchedule}
  priorityClassName: ""
  resources:
    requests: {cpu: 10m, memory: 96Mi}
    limits: {memory: 512Mi}
  extraVolumes: []
  extraVolumeMounts: []

coordinator:
  # For each pool of two or more nodes. The second is a standby. With 0, run your own.
  # With pools.siteLeases, every pool runs at least 3, or one on each node if it has fewer.
  replicas: 2
  port: 10270
  # Runs beside each coordinator, only with pools.siteLeases.
  etcd:
    # Version 3.5 or later. By default that of the control plane's own etcd pod.
    image: ""
    port: 10275 # and the next two
    resources:
      requests: {cpu: 20m, memory: 64Mi}
      limits: {memory: 512Mi}
  extraArgs: []
  nodeSelector: {}
  tolerations: []
  priorityClassName: ""
  resources:
    requests: {cpu: 20m, memory: 128Mi}
    limits: {memory: 1Gi}
  extraVolumes: []
  extraVolumeMounts: []

gateway:
  # Sends each change to hubs as a delta. Hubs use it only if they are given --gateway-addr.
  enabled: false
  # A Secret with tls.crt and tls.key, for the name at which hubs reach the Service.
  tlsSecret: ""
  # The CA of the nodes' certificates. With kubeadm that is the cluster's own, which every pod is given.
  clientCAFile: /var/run/secrets/kubernetes.io/serviceaccount/ca.crt
  # Lets it write a node's Lease when that kubelet asks. Without the right, hubs send renewals to the apiserver.
  renewsLeases: true
  replicas: 2
  # Its load balancer must pass TCP on, and not end TLS.
  service:
    type: LoadBalancer
    port: 10272
    nodePort: 0 # any
    annotations: {}
  extraArgs: []
  nodeSelector: {}
  tolerations:
    - {key: node-role.kubernetes.io/control-plane, operator: Exists, effect: NoSchedule}
  priorityClassName: ""
  resources:
    requests: {cpu: 50m, memory: 192Mi}
    limits: {memory: 2Gi}
  extraVolumes: []
  extraVolumeMounts: []

tunnel:
  # Lets `kubectl logs` and `exec` reach nodes behind NAT. It runs the gateway's pods, as set above, also without deltas.
  # Each apiserver needs `pool-coordinator egress install` too.
  enabled: false
  # Where hubs reach the Service. By default that is its node port, on the host at which each reaches the apiserver.
  host: ""
  port: 0
  # A load balancer must pass TCP on, and not end TLS.
  service:
    type: NodePort
    port: 10279
    nodePort: 30279
    annotations: {}
  # By default Helm makes a certificate. Otherwise a Secret with tls.crt and tls.key for the DNS name yurthub-tunnel.
  tlsSecret: ""
  # The CA of that Secret, in PEM. By default its ca.crt.
  ca: ""
