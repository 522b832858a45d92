"""Serves one connection at a time: `GET /N`, or N alone on a line, makes it count to N."""

import re
import socket
import sys


def serve(connection):
    with connection, connection.makefile("rb") as lines:
        request = lines.readline()
        is_http = request.startswith(b"GET ")
        while is_http and lines.readline().strip():
            pass
        number = re.match(rb"(?:GET /)?(\d*)", request)[1]
        for _ in range(int(number or 0)):
            pass
        head = b"HTTP/1.1 200 OK\r\nContent-Length: 3\r\nConnection: close\r\n\r\n"
        connection.sendall((head if is_http else b"") + b"ok\n")


if len(sys.argv) > 1:
    listener = socket.create_server(("", int(sys.argv[1])), backlog=511)
else:
    listener = socket.socket(fileno=sys.stdin.fileno())
print("Ready to accept connections", flush=True)
while True:
    try:
        serve(listener.accept()[0])
    except ConnectionError:
        pass
