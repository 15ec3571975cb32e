"""`nfd-agent preview` shows what applying some NodeFeatureRules would do, and writes nothing.

- `snapshot` reads the child and the parent.
- `effects` works out what would change, with the decisions of `discover` and `aggregate` themselves.
"""
