"""Four JSON servers and four clients on socket pairs: eight threads that contend for the GIL.

Prints the seconds of its timed part. The argument multiplies the work.
"""

import json
import socket
import sys
import threading
import time

REQUESTS = int(2000 * float(sys.argv[1] if sys.argv[1:] else 1))
PAYLOAD = json.dumps({str(i): [i] * 5 for i in range(40)}).encode()


def serve(connection):
    while data := connection.recv(65536):
        connection.sendall(json.dumps(json.loads(data)).encode())


def ask(connection):
    with connection:
        for _ in range(REQUESTS):
            connection.sendall(PAYLOAD)
            connection.recv(65536)


threads = []
for _ in range(4):
    server, client = socket.socketpair()
    threads += [threading.Thread(target=serve, args=(server,)), threading.Thread(target=ask, args=(client,))]
start = time.perf_counter()
for thread in threads:
    thread.start()
for thread in threads:
    thread.join()
print(time.perf_counter() - start)
