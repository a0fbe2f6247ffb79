"""One call into the regular expression engine never returns.

Report: https://github.com/python/cpython/issues/137765
Needs: the standard library
Observed: A space matches both alternatives of the repeated group, so a failing search tries
exponentially many splits. --fixed has an unambiguous pattern.
"""

import re
import sys

BODY = r"[^;]*;" if "--fixed" in sys.argv else r"(?:[^;]| )*;"


def first_statement(source):
    return re.match(BODY, source)


print("ready", flush=True)
first_statement("word " * 60)
print("done")
