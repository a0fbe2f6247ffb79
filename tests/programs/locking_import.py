"""Takes one of the main program's locks while it is imported."""

import __main__

__main__.importing.wait()
with __main__.registry:
    pass
