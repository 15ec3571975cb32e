"""Counts the IP bytes on a site's link in an ordinary day: `make bench-shop`. `docs/performance.md` has the method.

- `workload` has the day's numbers, and the sample that stands for each part.
- `run` measures one contender, in a process and a cluster of its own. `site` sets that cluster up, `other_sites`
  simulates the rest of its Nodes, and `endpoints` its Services.
- `contenders` lists what is compared. `our_hubs` and `openyurt` install them.
- `parts` runs each part of the day, and `clients` checks that the site got it. `audit` counts requests.
- `figures` stores what was counted and scales it to a day, `tables` holds the tables and targets, and `chart` draws it.
"""
