"""PyMySQL has no pool of its own, so a stack of connections stands in for one."""

import os
import queue
import time

import pymysql

from plans import plans


def connect(plan):
    return pymysql.connect(
        host=os.environ["PGHOST"],
        user="lab",
        password=os.environ["MYSQL_PWD"],
        database="lab",
        autocommit=True,
        ssl={"check_hostname": False} if plan.sslmode == "require" else None,
    )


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
    pool, connections = queue.LifoQueue(), [connect(plan) for _ in range(plan.size)]
    for connection in connections:
        pool.put(connection)
    plan.play_on_threads(plan.size, client, pool)
    for connection in connections:
        connection.close()
    plan.report()
