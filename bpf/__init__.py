"""The probes: their source for bcc, and compiled objects for libbpf."""
