"""`nfd-agent discover`: what the rules make of a machine's features, on its Node."""
