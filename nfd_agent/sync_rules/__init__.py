"""`nfd-agent sync-rules` copies to this cluster the NodeFeatureRules that the parent's Subscriptions feed to it.

- `job` watches both clusters and writes the child's rules.
- `decisions` decides what to do with each rule.
"""
