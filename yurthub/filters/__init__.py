"""OpenYurt's filters, which change or hide objects for some components. `manager.FilterManager` is the entry point.

A *component* here is a client program, such as kube-proxy, recognised by its User-Agent. `inputs` collects what the
filters depend on, a `chain` binds a component's filters to those inputs, and one of two modules applies the chain:

- `views` filters what a mirror serves, and corrects open watches when an input changes.
- `response_filter` filters replies from the cloud or the offline cache. Such a watch cannot be corrected, so it gets a
  410 when `list_history` shows that its client listed under other inputs.

`interface` defines a filter, and `registry` says which component gets which. The filters are in `topology`,
`services`, `redirection`, `site_dns` and `readmission`, and do no I/O.
`known_services` indexes the Services for `inputs`.

To add a filter, subclass `Filter` or `JsonFilter`. Add an instance to `registry.FILTERS`, and its name at the same
position of `FILTER_NAMES` in `config.values`. A `JsonFilter` for a new resource also needs that resource's protobuf
message in `interface._MESSAGES`. A new input is a field of `FilterInputs`, which `InputTracker.gather` fills in.
"""
