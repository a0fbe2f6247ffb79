"""The parts of the report that the text and the HTML page both show, so that the two never disagree.

writer.py    What a section is written to.
verdict.py   The verdict's tone and first words, and the finding behind it.
blame.py     Who made whom wait, grouped by lock and code.
evidence.py  One thread's part in a finding.
threads.py   Where every thread is at the end of a dump or of a standstill.
tasks.py     The same for asyncio's tasks.
waits.py     Where threads waited and for whom, and where each thread's time went.
figures.py   The GIL by thread, contended locks, blame, throws and pauses.
ending.py    How each process died, and whether gilscope ended it.
watched.py   Sentences on what was watched and what was missed.

A *caveat* is a reason why a finding may be missing.
"""
