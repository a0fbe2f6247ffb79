"""Arms faulthandler's watchdog for a part of the run, as pytest's faulthandler_timeout does for each test.

The main thread holds a lock from then on, but only to keep the watchdog asleep.
"""

import faulthandler
import threading
import time

time.sleep(2)
faulthandler.dump_traceback_later(60)
thread = threading.Thread(target=time.sleep, args=(0.1,))
thread.start()
thread.join()
