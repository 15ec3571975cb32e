"""Implements Go's text/template as NFD's rules use it, with the Sprig functions that suit labels.

The Python packages that offer this wrap Go itself, where a template that loops cannot be stopped. Here a template
runs under a budget, and every mistake in it is a ValueError.

- `lexer` and `parser` turn source into the nodes of `tree`, and `execution` runs them.
- `functions` has Go's built-in functions, and `sprig` has Sprig's, with `conversions` and `semver`.
- `values` prints values as Go does, and bounds their size.
"""
