"""Opens connections one after another, asks once on each, and keeps them all."""

import signal
import socket
import sys
import time

IP_BIND_ADDRESS_NO_PORT = 24  # Python names it only from 3.12 on.

source, server, port, count = sys.argv[1:]
kept = []
start = time.monotonic()
for number in range(int(count)):
    connection = socket.socket()
    connection.setsockopt(socket.IPPROTO_IP, IP_BIND_ADDRESS_NO_PORT, 1)
    connection.bind((source, 0))
    connection.connect((server, int(port)))
    question = b"%d\n" % number
    connection.sendall(question)
    assert connection.recv(64) == question
    kept.append(connection)
print(time.monotonic() - start, "seconds", flush=True)
signal.pause()
