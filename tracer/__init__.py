"""All that touches a live process."""
