import time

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
        plan.play_on_threads(2 * plan.size, client, pool)
    plan.report()
