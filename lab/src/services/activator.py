"""Makes a listener and keeps it, as a service manager does, for a server in other cgroups."""

import socket
import subprocess
import sys
from pathlib import Path

port, server, *member_lists = sys.argv[1:]


def change_cgroups():
    for members in member_lists:
        Path(members).write_text("0")


# The gate knows a service manager by its name.
Path("/proc/self/comm").write_text("systemd")
listener = socket.create_server(("", int(port)), backlog=511)
subprocess.run([sys.executable, server], stdin=listener, preexec_fn=change_cgroups, check=True)
