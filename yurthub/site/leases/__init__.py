"""The Leases that live in the site."""
