"""`nfd-agent aggregate`: the labels that a cluster's nodes share, on its ManagedCluster."""
