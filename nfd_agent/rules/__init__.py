"""The NodeFeatureRule API.

`model` and `expressions` read a rule, `matching` tries it on a machine's features, `evaluation` runs all rules in
order, and `outputs` keeps what they give within NFD's namespaces. `files` finds rules on disk.
"""
