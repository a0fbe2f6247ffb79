"""The report as one HTML page that needs no network.

document.py        Puts the page together.
findings.py        Shows the findings.
wait_graph.py      Draws who waits for whom across processes.
tables.py          The tables of waits, locks and blame.
html_writer.py     Writes the sections that the text report also has.
markup.py          Makes elements, tables, stacks and the drawing of a cycle, with every name escaped.
timeline_data.py   Chooses the data of the timeline, and bounds its size.
wait_parts.py      Divides each wait into parts that add up.
focus.py           Finds the holds and waits that each finding is about.
script/            Runs in the browser. Each file begins with what it is for.
style.css          The style sheet.

notebook.py is no part of the page. It makes what a trace shows in Jupyter.
"""
