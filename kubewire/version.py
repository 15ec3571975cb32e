"""The build reads it from here. Asking importlib.metadata would cost every daemon 2 MB."""

VERSION = "0.1.0"
