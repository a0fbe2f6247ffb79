"""Words things for people: names from the target made safe, durations, counts, and short C++ names."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Iterable
from functools import lru_cache

# Controls start terminal escapes; format characters include the bidi overrides, which reorder what is
# shown; surrogates can't be encoded; and the two separators break lines.
_UNSAFE = frozenset({"Cc", "Cf", "Cs", "Zl", "Zp"})
_UNITS_NS = ((3_600_000_000_000, "h"), (60_000_000_000, "min"), (1_000_000_000, "s"), (1_000_000, "ms"))
_SIGNALS = """HUP INT QUIT ILL TRAP ABRT BUS FPE KILL USR1 SEGV USR2 PIPE ALRM TERM STKFLT CHLD CONT STOP TSTP
    TTIN TTOU URG XCPU XFSZ VTALRM PROF WINCH IO PWR SYS""".split()  # noqa: SIM905
_OPERATOR = re.compile(r"operator\s*(?:\(\)|\[\]|[-+*/%^&|~!=<>,]+)")
_NOISE = re.compile(r"\(anonymous namespace\)::|\[abi:\w+\]| \[clone [^\]]*\]|::h[0-9a-f]{16}$|__cxx11::")
_CLONE = re.compile(r"(\.(cold|part|isra|constprop|lto_priv|localalias|llvm)(\.\d+)*)+$")


def safe(name: str) -> str:
    """Returns `name` on one line, with whatever a terminal would act on written as an escape."""
    if name.isprintable():
        return name
    return "".join(ascii(c)[1:-1] if unicodedata.category(c) in _UNSAFE else c for c in name)


def duration(ns: float) -> str:
    """Returns a time with three significant digits and a unit: 850 ns, 12.3 ms, 1.20 s."""
    for size, unit in (*_UNITS_NS, (1_000, "µs")):
        # Minutes and hours only from two on: 90 s is clearer than 1.50 min.
        if abs(ns) >= size * (2 if size > 1_000_000_000 else 0.9995):
            value = ns / size
            return f"{value:.{2 if abs(value) < 9.995 else 1 if abs(value) < 99.95 else 0}f} {unit}"
    return f"{ns:.0f} ns" if ns else "0"


def percent(share: float) -> str:
    """Returns a share of one as a percentage, which is never rounded to 0% or to 100%."""
    if 0 < share < 0.01:
        return "<1%"
    return ">99%" if 0.99 < share < 1 else f"{share:.0%}"


def counted(number: int, noun: str, plural: str = "") -> str:
    """Returns a number with its noun in the right form: "1 wait", "2,000 waits"."""
    return f"{number:,} {noun if number == 1 else plural or noun + 's'}"


def listed(names: Iterable[str], limit: int = 4) -> str:
    """Returns names as a sentence lists them: "a, b and c", or "a, b, c and 7 more"."""
    items = list(names)
    if len(items) > limit:
        items[limit - 1 :] = [f"{len(items) - limit + 1:,} more"]
    return " and ".join(filter(None, [", ".join(items[:-1]), *items[-1:]]))


def clip(text: str, width: int) -> str:
    """Returns `text` with its middle left out if it is too long, since both ends of a name tell more."""
    if len(text) <= width:
        return text
    head = (width - 1) // 3
    return f"{text[:head]}…{text[len(text) - (width - 1 - head) :]}"


@lru_cache(maxsize=1 << 15)
def shorten(name: str, width: int = 80) -> str:
    """Returns a demangled name without its return type, parameters, template arguments and clone suffix."""
    name = _CLONE.sub("", _NOISE.sub("", name))
    kept: list[str] = []
    depth = position = 0
    while position < len(name):
        if operator := _OPERATOR.match(name, position):
            if not depth:
                kept.append(operator.group().replace(" ", ""))
            position = operator.end()
            continue
        character = name[position]
        position += 1
        if character == "<" and not depth and not kept:
            return clip(name, width)  # Rust's <Type as Trait>::method says nothing without its brackets
        if character in "<(":
            if not depth and character == "<":
                kept.append("<…>")
            depth += 1
        elif character in ">)" and depth:
            depth -= 1
        elif not depth:
            kept.append(character)
    bare = re.sub(r" (const|volatile|&&?)(?=$|::| )", "", "".join(kept)).strip()
    # What stands before the last space is a template's return type, unless it is `operator new`.
    start = bare.rfind(" ", 0, bare.find("operator ") if "operator " in bare else len(bare))
    return clip(bare[start + 1 :] or name, width)


def signal_name(number: int) -> str:
    """Returns a signal's name, by Linux's numbers, since a trace may be read on another system."""
    return f"SIG{_SIGNALS[number - 1]}" if 0 < number <= len(_SIGNALS) else f"signal {number}"
