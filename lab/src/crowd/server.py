"""Answers each connection once and keeps it. When it has its share, a new process takes over."""

import os
import signal
import socket
import sys

port, share = map(int, sys.argv[1:])
listener = socket.create_server(("", port))
print("Ready to accept connections", flush=True)
while True:
    kept = []
    while len(kept) < share:
        connection = listener.accept()[0]
        connection.sendall(connection.recv(64))
        kept.append(connection)
    if os.fork():
        signal.pause()
