"""Where the events of a recording come from."""
