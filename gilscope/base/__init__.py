"""What every other package may use: errors, and the care that a program needs when it runs as root.

errors.py           The exceptions, each with a cause and a remedy.
output.py           Opens every file that gilscope writes.
transaction.py      Writes several files so that they appear together or not at all.
paths.py            Follows a path without being misled by another user's symbolic link.
hidden_files.py     Files that are written out of sight, and named when they are whole.
sudo.py             The user who called sudo, called the *invoking user*.
imports.py          Imports numpy and matplotlib without their side effects.
working_folder.py   Leaves the working folder while a library that would read it runs.
own_program.py      Starts one of gilscope's modules in a Python of its own.
linux.py            Constants of Linux that some builds of Python leave out.
compression.py      Zstandard, from wherever this Python has it.
"""
