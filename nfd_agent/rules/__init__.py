"""The NodeFeatureRule API.

`model` and `expressions` read a rule, `matching` tries it on a machine's features, `evaluation` runs all rules in
order, and `outputs` keeps what they give within NFD's namespaces. `doubts` keeps them from matching on what could not
be read. `files` finds rules on disk.
"""
