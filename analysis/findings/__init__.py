"""The detectors: one module for each kind of finding."""
