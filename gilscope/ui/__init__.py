"""The parts from which the commands build what a user types and sees.

flags.py             The flags that several commands share.
reporting.py         Loads traces, prints a report, and applies --fail-on.
progress.py          Progress bars.
record_messages.py   What `record` says while it runs.
top_screen.py        What `top` shows.
top_places.py        Its list of waits, whose rows open.
"""
