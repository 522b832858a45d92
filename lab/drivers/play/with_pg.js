// Plays plans. lab/src/client/program.rs has the format.
const { createInterface } = require("node:readline");
const { setTimeout: sleep } = require("node:timers/promises");
const { Pool } = require("pg");

const lines = createInterface({ input: process.stdin })[Symbol.asyncIterator]();
const readLine = async () => (await lines.next()).value;

let start;
const now = () => (performance.now() - start) / 1000;

async function request(pool, ping, arrived, [kind, transaction, ...steps]) {
  let [connection, paused, failure] = [undefined, 0, undefined];
  try {
    connection = await pool.connect();
    if (ping) await connection.query("SELECT 1");
    for (const step of transaction === "true" ? ["BEGIN", ...steps, "COMMIT"] : steps) {
      if (isNaN(step)) {
        await connection.query(step);
      } else {
        const before = now();
        await sleep(1000 * step);
        paused += now() - before;
      }
    }
  } catch (error) {
    failure = error;
  }
  connection?.release(failure);
  return [kind, arrived, now(), paused, JSON.stringify(failure?.message)].join("\t") + "\n";
}

async function play([size, tls, ping, until, warmUp]) {
  const [clients, running, results] = [[], [], []];
  for (let line; (line = await readLine()); ) {
    const [at, ...requests] = line.split("\f");
    clients.push([Number(at), requests.map((it) => it.split("\t"))]);
  }
  const pool = new Pool({ max: Number(size), ssl: tls === "true" && { rejectUnauthorized: false } });
  const all = await Promise.all(Array.from({ length: size }, () => pool.connect()));
  await Promise.all(all.map((connection) => connection.query(warmUp)));
  all.forEach((connection) => connection.release());
  console.log("ready");
  await readLine();
  start = performance.now();

  async function client(arrived, requests) {
    let turn = 0;
    do {
      results.push(await request(pool, ping === "true", arrived, requests[turn++ % requests.length]));
    } while ((arrived = now()) < Number(until));
  }
  for (const [at, requests] of clients) {
    // A timer may fire a little early.
    while (now() < at) await sleep(1000 * (at - now()));
    running.push(client(at, requests));
  }
  await Promise.all(running);
  await pool.end();
  console.log(results.join(""));
}

(async () => {
  for (let header; (header = await readLine()); ) await play(header.split("\t"));
})();
