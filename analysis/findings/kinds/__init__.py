"""One module for each kind of finding, named after it. Each ends with the `DETECTOR` that registry.py lists.

No module here imports another: what two of them need belongs in the package above.
"""
