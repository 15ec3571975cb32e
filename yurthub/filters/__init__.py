"""OpenYurt's filters: what some components are shown in place of the cloud's objects. `filtering` is the way in.

- `interface` says what a filter is, and `topology`, `services` and `redirection` have the seven; `narrowing` is
  topology's edit. `chain` applies several, and shares the results. `configuration` says which component gets which.
  All of these are pure.
- `inputs` gathers what filters depend on, from the Services' mirror and from small watches of its own (`watched`).
- `views` filters what a mirror serves, and corrects open watches when an input changes.
- `sieve` filters what comes from the cloud or the offline cache. Such a watch cannot be corrected, so it gets a 410
  when `listings` says that its client's list was made under other inputs.
"""
