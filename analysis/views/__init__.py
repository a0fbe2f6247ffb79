"""Shows a Report. A view chooses what fits and how to word it; what is true is decided in findings/.

The views, none of which imports another:

text/            The report for a terminal or a log.
json_report.py   The report for scripts.
html/            One page with the findings and a timeline to zoom.
plot/            A picture of the timeline.
exports/         The formats of other tools. Its table of formats also names the HTML page.

What they share:

sections/        The parts of the report that the text and the page both show.
lanes/           What every drawing of a timeline needs.
pauses.py        Sums stop-the-world pauses by their cause.
outfile.py       Opens a view's file without replacing a trace.
"""
