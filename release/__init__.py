"""Makes what a release needs from the source. It is not in the wheel.

- `__main__` builds a whole release, and `image` its container images.
- `bundle` builds the archive for machines with no Python, and `interpreter` fetches the Python that goes in it.
- `lock` pins the Python packages in requirements/.
- `reference` writes the manual's page of commands.
"""
