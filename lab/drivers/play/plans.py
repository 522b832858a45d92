"""Reads plans and writes results. lab/src/client/program.rs has the format."""

import gc
import itertools
import sys
import time
from concurrent.futures import ThreadPoolExecutor


class Plan:
    def __init__(self, header):
        size, tls, ping, until, self.warm_up = header.split("\t")
        self.size, self.ping, self.until = int(size), ping == "true", float(until)
        self.sslmode = "require" if tls == "true" else "disable"
        lines = (line.rstrip("\n").split("\f") for line in iter(sys.stdin.readline, "\n"))
        self.clients = [(float(at), [parse(it) for it in requests]) for at, *requests in lines]
        self.results = []

    def wait_for_start(self):
        # Or the plan's own objects make for a long collection in the middle of it.
        gc.collect()
        gc.freeze()
        print("ready", flush=True)
        sys.stdin.readline()
        self.start = time.monotonic()

    def play_on_threads(self, count, client, pool):
        with ThreadPoolExecutor(count) as threads:
            self.wait_for_start()
            clients = []
            for at, requests in self.clients:
                time.sleep(max(0, at - self.now()))
                clients.append(threads.submit(client, self, pool, at, requests))
        for it in clients:
            it.result()

    def now(self):
        return time.monotonic() - self.start

    def turns(self, arrived, requests):
        """One client's requests, each with its time of arrival."""
        for request in itertools.cycle(requests):
            yield arrived, *request
            arrived = self.now()
            if arrived >= self.until:
                return

    def record(self, kind, arrived, paused, error):
        self.results.append((kind, arrived, self.now(), paused, repr(error) if error else ""))

    def report(self):
        print("".join("\t".join(map(str, it)) + "\n" for it in self.results), flush=True)
        gc.unfreeze()


def parse(request):
    kind, transaction, *steps = request.split("\t")
    return kind, transaction == "true", [float(it) if it[0].isdigit() else it for it in steps]


def plans():
    return map(Plan, iter(sys.stdin.readline, ""))
