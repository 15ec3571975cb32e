"""Measurements on the lab. They print figures; the tests never depend on time."""
