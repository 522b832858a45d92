import logging
import time

import psycopg
import psycopg_pool


def turn(way, connect):
    try:
        with connect() as connection:
            said = connection.execute("SELECT 'ok'").fetchone()[0]
            connection.close()
    except psycopg.Error as error:
        said = f"{type(error).__name__} [{error.sqlstate}] {error}"
    print(f"{way}:", *said.split(), flush=True)


# The pool connects in the background, and tells only its logger why it cannot.
logging.basicConfig(format="pool: logged %(message)s")
logging.getLogger("psycopg.pool").addFilter(lambda record: "discarding" not in record.msg)
print(f"version: psycopg {psycopg.__version__}, psycopg_pool {psycopg_pool.__version__}")
pool = psycopg_pool.ConnectionPool(min_size=2, timeout=0.5, open=True)
while True:
    turn("connect", psycopg.connect)
    turn("pool", pool.connection)
    time.sleep(0.2)
