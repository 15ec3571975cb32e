"""Works out what a Kubernetes API request asks for, by the apiserver's own rules. Nothing here does I/O.

    method and URL -> `request_info` -> RequestInfo -> `options` -> ReadOptions

- `request_info` finds the verb, resource, namespace and name. `resources` has the types that name a resource.
- `options` parses and validates the query of a get, list or watch. It uses `selectors` for label and field
  selectors, `paging` for continue tokens, and `durations` for Go's duration strings.
- `negotiation` chooses the reply's encoding from the Accept header.
"""
