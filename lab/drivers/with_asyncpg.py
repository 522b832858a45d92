import asyncio

import asyncpg


async def turn(way, connect):
    try:
        connection = await connect()
        said = await connection.fetchval("SELECT 'ok'")
        await connection.close()
    except (asyncpg.PostgresError, OSError) as error:
        said = f"{type(error).__name__} [{getattr(error, 'sqlstate', None)}] {error}"
    print(f"{way}: {said}", flush=True)


async def main():
    print(f"version: asyncpg {asyncpg.__version__}")
    pool = await asyncpg.create_pool(min_size=2, max_size=2)
    while True:
        await turn("connect", asyncpg.connect)
        await turn("pool", pool.acquire)
        await asyncio.sleep(0.2)


asyncio.run(main())
