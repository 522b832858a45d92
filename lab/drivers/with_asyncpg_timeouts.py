"""Opens its sessions, and at SIGUSR1 gives each a query that it abandons."""

import asyncio
import signal

import asyncpg


async def abandon(connection):
    try:
        await connection.execute("SELECT pg_sleep(600)", timeout=1)
    except asyncio.TimeoutError:
        # This waits for the abandoned query to end.
        print(await connection.fetchval("SELECT 'cancelled'"), flush=True)


async def main():
    go = asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGUSR1, go.set)
    connections = [await asyncpg.connect() for _ in range(12)]
    print("ready", flush=True)
    await go.wait()
    await asyncio.gather(*map(abandon, connections))


asyncio.run(main())
