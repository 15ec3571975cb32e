"""`nfd-agent discover` evaluates the rules on a machine's features, and puts the result on its Node.

- `job` reads the machine, watches the rules and writes the Node.
- `node_patches` computes the patches.
"""
