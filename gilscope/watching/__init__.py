"""The parts of `gilscope watch`, which stays beside a service for weeks.

watcher.py   Decides when to save a trace, and logs that.
session.py   A recording that outlasts its file.
folder.py    The folder of saved traces, and its size limit.
metrics.py   The figures for Prometheus.
"""
