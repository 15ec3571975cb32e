"""Evaluates NFD's NodeFeatureRules.

- `files` finds rules on disk, and `model` and `expressions` parse them.
- `evaluation` runs all rules in order, and `matching` tries one rule's terms on a machine's features.
- `spelling` finds names that no machine has, and `schema` what a cluster would refuse.
- `unreadable` keeps a term from matching on what could not be read.
- `outputs` collects the labels and other results, and checks them against NFD's namespaces and our limits.
"""
