image:
  # An image of yours with `nfd-agent` on its PATH. None is published.
  repository: nfd-agent
  tag: "" # the chart's appVersion
  pullPolicy: IfNotPresent
imagePullSecrets: []

# How `aggregate` and `sync-rules` reach the parent.
parent:
  # The Secret that Clusternet's agent leaves in this cluster. Used unless kubeconfigSecret is set.
  secret:
    namespace: clusternet-system
    name: parent-cluster
  # A Secret in the release's namespace whose keys `aggregate` and `sync-rules` are kubeconfigs.
  # It needs the next two.
  kubeconfigSecret: ""
  clusterId: ""
  namespace: ""

# `aggregate` and `sync-rules` run only on control-plane nodes, and on nodes with the label
# node-restriction.kubernetes.io/cloud=true. A nodeSelector chooses among those.
aggregate:
  enabled: true
  replicas: 1
  threshold: "0.8"
  prefixes: [node.clusternet.io/] # each may end in =SHARE or =any
  removalDelay: 30s
  sameNode: {} # NAME: SELECTOR, such as fast-gpu: "nvidia.com/gpu.present=true,example.com/sriov"
  countNodes: [] # labels' keys, or their beginnings
  countFree: [] # extended resources, such as nvidia.com/gpu. With any, `aggregate` may read all pods
  poolDuration: 72h # as autonomy.poolDuration of yurthub's chart, or "never" where that keeps no pods
  extraArgs: []
  nodeSelector: {}
  tolerations:
    - {key: node-role.kubernetes.io/control-plane, operator: Exists, effect: NoSchedule}
  resources:
    requests: {cpu: 10m, memory: 80Mi}
    limits: {memory: 256Mi}

# Only for a parent without Clusternet's controllers, which otherwise deliver the rules.
syncRules:
  enabled: false
  replicas: 1
  extraArgs: []
  nodeSelector: {}
  tolerations:
    - {key: node-role.kubernetes.io/control-plane, operator: Exists, effect: NoSchedule}
  resources:
    requests: {cpu: 10m, memory: 80Mi}
    limits: {memory: 256Mi}

# Turn the DaemonSet off where NFD or the systemd unit runs. The nodes' right to read rules has its own switch.
discover:
  enabled: true
  nodesMayReadRules: true
  clusterFeatures: true # with that, they also read vendors' NodeFeature objects
  publishFeatures: false # each node writes its own NodeFeature object here, for `nfd-agent preview`
  # kubelet's credential, and the folders of the files that it names. These are kubeadm's.
  kubeconfig: /etc/kubernetes/kubelet.conf
  credentialFolders: [/var/lib/kubelet/pki]
  # Mounted read-only under /host. Take out those that your machines lack and cannot create.
  hostFolders: [/proc, /sys, /boot, /lib/modules, /usr/lib, /usr/src, /etc/kubernetes/node-feature-discovery/features.d]
  interval: 10s
  builtinLabels: false
  workerConfig: {} # as worker.config of NFD's chart. It turns builtinLabels on
  enableTaints: false
  extraArgs: []
  nodeSelector:
    kubernetes.io/os: linux
  tolerations:
    - operator: Exists # or a rule's taint would evict the pod that must take it off again
  resources:
    requests: {cpu: 10m, memory: 80Mi}
    limits: {memory: 256Mi}

# For a release in the parent, with parent-values.yaml: accounts for each child, in its own namespace.
children: []
# - namespace: shop-a
#   managedCluster: shop-a   # the only one that it may patch
#   syncRules: true          # may also read all Subscriptions and NodeFeatureRules
