import asyncio
from contextlib import nullcontext

import asyncpg

from plans import plans


async def client(plan, pool, at, requests):
    for arrived, kind, transaction, steps in plan.turns(at, requests):
        paused, failure = 0, None
        try:
            async with pool.acquire() as connection:
                if plan.ping:
                    await connection.execute("SELECT 1")
                async with connection.transaction() if transaction else nullcontext():
                    for step in steps:
                        if isinstance(step, str):
                            await connection.fetch(step)
                        else:
                            before = plan.now()
                            await asyncio.sleep(step)
                            paused += plan.now() - before
        except (asyncpg.PostgresError, asyncpg.InterfaceError, OSError) as error:
            failure = error
        plan.record(kind, arrived, paused, failure)


async def play(plan):
    async with asyncpg.create_pool(min_size=plan.size, max_size=plan.size, ssl=plan.sslmode) as pool:
        for connection in [await pool.acquire() for _ in range(plan.size)]:
            await connection.execute(plan.warm_up)
            await pool.release(connection)
        plan.wait_for_start()
        clients = []
        for at, requests in plan.clients:
            await asyncio.sleep(at - plan.now())
            clients.append(asyncio.create_task(client(plan, pool, at, requests)))
        await asyncio.gather(*clients)


for plan in plans():
    asyncio.run(play(plan))
    plan.report()
