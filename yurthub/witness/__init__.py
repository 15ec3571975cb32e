"""Tells the manager whether a node that the cloud has lost can still be heard on the LAN.

The manager asks in the pool's ConfigMap, and each hub answers in its own Hub object; `poolapi.absences` has both
formats. From the answers the manager tells a dead node from one that is cut off. Until it asks, a hub only notes whom
its coordinator hears, and sends nothing.

- `component`: takes the questions, probes the nodes, and writes the answers.
- `hearing`: decides what this hub can truthfully say of a node.
- `reports`: decides when that has to be written.
- `probe`: connects to a node's kubelet.
"""
