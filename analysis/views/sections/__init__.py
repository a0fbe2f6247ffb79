"""The parts of the report that the text and the HTML page both show, so that the two never disagree.

writer.py    What a section is written to.
threads.py   Where every thread is at the end of a dump or of a standstill.
figures.py   The GIL by thread, contended locks, blame, throws and pauses.
watched.py   Sentences on what was watched and what was missed.

A *caveat* is a reason why a finding may be missing.
"""
