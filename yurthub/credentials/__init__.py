"""The node's keys, certificates and CA, as they are stored in `<root-dir>/pki`. Nothing here uses the network.

`upstream.client` gets its kubeconfig from `NodeCredential.load`. `certificates` obtains new certificates from the
cluster, and stores them through the files defined here.

- `node`: decides which credential and CA the hub uses as the node.
- `files`: a certificate with its key, and small state files that tolerate a full disk.
- `inherited`: the certificates that OpenYurt's hub or kubeadm left on the node.
- `retired`: the CAs that the cluster has replaced, and that must not be trusted again.
- `route`: the bootstrap file's proxy and server name, saved for when that file is gone.
- `kubelet`: the node-local CA, and kubelet's certificate for the hub's TLS port.
"""
