"""Keeps Services working in an outage, by showing pods' live addresses and readiness in the mirrors' endpoints.

Without the cloud, nothing updates EndpointSlices when a pod restarts or a node dies. So each hub learns its own pods'
state from kubelet's status patches, and exchanges that with the other hubs as *pod reports*, through the coordinator.
It applies the result to what its mirrors serve. The mirrors themselves, and so the disk and the pool, keep the cloud's
objects. A node is *silent* when its hub or its kubelet has stopped responding, and its pods are then shown as unready.

- `overlay`: the component, which applies the live state to the mirrors, and withdraws it once the cloud agrees.
- `local_pods`: learns this node's pods from kubelet's patches.
- `kubelet`: parses those patches, and knows the statuses that the cloud has accepted and whether kubelet is silent.
- `pod_reports`: sends this node's report and receives the others', which `neighbours` keeps.
- `policy`: decides which nodes are overlaid, and for how long after an outage.
- `endpoints`: edits one EndpointSlice or Endpoints object.
- `site_dns`: picks the site's DNS pods out of the reports, for the `sitedns` filter.
"""
