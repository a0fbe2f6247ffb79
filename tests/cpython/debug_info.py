"""Asks gdb what a build's debug information says of its structs."""

import subprocess


def offsets_by_gdb(path, members, sizes=None):
    """`members` gives each offset's structs and member names, split by "|". The first that exists counts."""
    questions = [(name, f"sizeof({struct})") for name, struct in (sizes or {}).items()]
    questions += [
        (name, f"(long) &(({struct} *) 0)->{member}")
        for name, (structs, names) in members.items()
        for struct in structs.split("|")
        for member in names.split("|")
    ]
    commands = [word for name, value in questions for word in ("-ex", f'printf "{name} %d\\n", {value}')]
    output = subprocess.run(["gdb", "-nx", "-batch", *commands, path], capture_output=True, text=True).stdout
    rows = map(str.split, reversed(output.splitlines()))
    return {row[0]: int(row[1]) for row in rows if len(row) == 2 and row[0] in dict(questions)}
