apiVersion: v2
name: nfd-agent
description: Labels nodes by their hardware, and lifts the common labels to Clusternet's ManagedCluster
type: application
version: 0.2.0
appVersion: 0.2.0
kubeVersion: ">=1.30.0-0"
