import time
from concurrent.futures import ThreadPoolExecutor

import psycopg
import psycopg_pool

from plans import plans


def client(plan, pool, at, requests):
    for arrived, kind, transaction, steps in plan.turns(at, requests):
        paused, failure = 0, None
        try:
            with pool.connection() as connection:
                if plan.ping:
                    connection.autocommit = True
                    connection.execute("SELECT 1")
                connection.autocommit = not transaction
                for step in steps:
                    if isinstance(step, str):
                        connection.execute(step)
                    else:
                        before = plan.now()
                        time.sleep(step)
                        paused += plan.now() - before
        except psycopg.Error as error:
            failure = error
        plan.record(kind, arrived, paused, failure)


for plan in plans():
    with psycopg_pool.ConnectionPool(f"sslmode={plan.sslmode}", min_size=plan.size) as pool:
        for connection in [pool.getconn() for _ in range(plan.size)]:
            connection.execute(plan.warm_up)
            connection.commit()
            pool.putconn(connection)
        with ThreadPoolExecutor(2 * plan.size) as threads:
            plan.wait_for_start()
            clients = []
            for at, requests in plan.clients:
                time.sleep(max(0, at - plan.now()))
                clients.append(threads.submit(client, plan, pool, at, requests))
        for it in clients:
            it.result()
    plan.report()
