"""The release number. The build reads it from here; asking importlib.metadata would cost every daemon 2 MB."""

VERSION = "0.2.0"
