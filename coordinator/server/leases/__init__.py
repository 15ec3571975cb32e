"""The store of the Leases that live in the site."""
