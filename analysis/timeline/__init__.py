"""Events to holds and waits, a batch at a time, and the figures summed from them. See docs/timelines.md."""
