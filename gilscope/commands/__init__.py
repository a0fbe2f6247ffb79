"""The commands, one module each.

A command's module has `add_arguments(parser)` and `run(arguments)`, which returns the exit status. Only the
module of the command that is run gets imported, so that `gilscope --help` is instant.

To add a command, write its module and add its row to COMMANDS. Commands don't import each other:
what they share is in ui/. demo_program.py is no command, but the program that `demo` records.
"""

# What each command does, by the name of its module.
COMMANDS = {
    "record": "trace processes or a command into a file, then report",
    "dump": "say why a job is stuck, right now or from a core file",
    "top": "show GIL and lock contention live",
    "watch": "stay beside a service, and save a trace at each new finding",
    "report": "print the findings and figures of traces",
    "diff": "compare two traces: did the fix help?",
    "plot": "draw each thread's timeline",
    "export": "write traces in another tool's format",
    "demo": "record a bundled program, then report and plot",
    "doctor": "say what is missing here, and the command that repairs it",
}
