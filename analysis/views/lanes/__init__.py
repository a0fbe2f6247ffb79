"""What every drawing of a timeline needs: the plot, the HTML page and Perfetto.

choice.py    Chooses the stretch of time, the threads and the markers.
legend.py    The colours and words for each state.
bins.py      Reduces any number of intervals to shares of pixels, and keeps the longest.
measure.py   Reads a run's intervals once, for all that a picture needs.

A *lane* is one thread's row. Its *body* shows the GIL and the waits, and a thin *strip* below shows what can
go on at the same time, such as holding a lock. A *look* is a state's colour and label. A *marker* is the
moment of a finding or of finalization. A *stretch* is a start and an end, and a *bin* one of its equal parts.
"""
