"""PyMySQL has no pool of its own, so a stack of connections stands in for one."""

import queue
import time

import pymysql

from mysql_login import connect
from plans import plans


def client(plan, pool, at, requests):
    for arrived, kind, transaction, steps in plan.turns(at, requests):
        paused, failure, connection = 0, None, pool.get()
        try:
            if plan.ping:
                connection.ping(reconnect=False)
            if transaction:
                connection.begin()
            for step in steps:
                if isinstance(step, str):
                    connection.cursor().execute(step)
                else:
                    before = plan.now()
                    time.sleep(step)
                    paused += plan.now() - before
            if transaction:
                connection.commit()
        except pymysql.Error as error:
            failure = error
        pool.put(connection)
        plan.record(kind, arrived, paused, failure)


for plan in plans():
    pool = queue.LifoQueue()
    connections = [connect(plan.sslmode == "require") for _ in range(plan.size)]
    for connection in connections:
        pool.put(connection)
    plan.play_on_threads(plan.size, client, pool)
    for connection in connections:
        connection.close()
    plan.report()
