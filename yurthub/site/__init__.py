"""What a site does for itself: it serves its own Leases, and keeps its Events until the cloud can have them."""
