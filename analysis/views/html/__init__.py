"""The report as one HTML page that needs no network.

document.py        Puts the page together, and shows the findings.
html_writer.py     Writes the sections that the text report also has.
markup.py          Makes elements, stacks and the drawing of a cycle, with every name escaped.
timeline_data.py   Chooses the data of the timeline, and bounds its size.
timeline.js        Draws the timeline in the browser.
style.css          The style sheet.
"""
