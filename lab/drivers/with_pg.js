const { readFileSync } = require("node:fs");
const { setTimeout: sleep } = require("node:timers/promises");
const { Client, Pool } = require("pg");

// node-postgres reads PGSSLMODE=require as verify-full, so say what libpq means by it.
const authority = process.env.PGSSLROOTCERT;
const ssl = authority
  ? { ca: readFileSync(authority), host: process.env.PGHOST }
  : { rejectUnauthorized: false };

async function turn(way, connect, discard) {
  let said;
  try {
    const client = await connect();
    said = (await client.query("SELECT 'ok' AS said")).rows[0].said;
    await discard(client);
  } catch (error) {
    said = `${error.constructor.name} [${error.code}] ${error.message}`;
  }
  console.log(`${way}: ${said}`);
}

async function alone() {
  const client = new Client({ ssl });
  await client.connect();
  return client;
}

async function main() {
  console.log(`version: pg ${require("pg/package.json").version}`);
  const pool = new Pool({ ssl, max: 2 });
  for (;;) {
    await turn("connect", alone, (client) => client.end());
    await turn("pool", () => pool.connect(), (client) => client.release(true));
    await sleep(200);
  }
}

main();
