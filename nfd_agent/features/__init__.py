"""A machine's features, under the names that NFD gives them.

`machine` reads them all through `host`, which sees only files: so a copy of another machine's /proc and /sys
gives that machine's features, whatever its architecture. `node_feature` reads a NodeFeature object instead.
"""
