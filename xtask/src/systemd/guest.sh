#!/bin/bash
# The package's life, in a guest with real systemd and Debian's own PostgreSQL service.
set -eu
finish() {
    status=$?
    [ $status = 0 ] || { journalctl --no-pager -n 40 -u dbweir; dbweir status; tail /tmp/load; } || true
    echo "the tests ended with status $status"
    # Setting the terminal waits until all that was written to it is out.
    stty -F /dev/ttyS0 sane
}
trap finish EXIT

# Says what is expected, and waits for it.
expect() {
    echo "${SECONDS}s: $1"
    shift
    for _ in $(seq 60); do
        "$@" >/dev/null 2>&1 && return
        sleep 0.5
    done
    "$@"
}
# Not in a pipe: jq takes no input at all for a success.
status() { json=$(dbweir status --json) && jq --exit-status "$1" <<<"$json"; }
gate() { status ".gates[0] | $1"; }
daemon() { systemctl show --property=MainPID --value dbweir; }
daemon_is_not() { [ "$(daemon)" != "$1" ] && gate .attached; }
some_yield() { ps -o ni= -C postgres | grep -qvw 0; }
not() { ! "$@"; }

export PATH=/usr/lib/postgresql/15/bin:$PATH PGHOST=127.0.0.1 PGUSER=postgres PGSSLMODE=disable
echo 'SELECT count(*) FROM (SELECT generate_series(1, 300000)) AS it' >/tmp/long
echo 'SELECT relname FROM pg_class WHERE oid = 1259' >/tmp/short
load() { pgbench --no-vacuum --time=120 "$@" >>/tmp/load 2>&1 & }
calm() { kill $(jobs -p) 2>/dev/null || true; wait; }

# Or this script would get no more of the CPUs than each backend does.
echo -20 >/proc/self/autogroup
insmod /test/inet_diag.ko
insmod /test/tcp_diag.ko
echo 'host all all 127.0.0.1/32 trust' >/etc/postgresql/15/main/pg_hba.conf
pg_ctlcluster 15 main reload
expect "the database is up" psql -c 'SELECT 1'

dpkg --install /test/old.deb >/dev/null
printf '[[gate]]\nname = "main"\nport = 5432\n' >>/etc/dbweir/dbweir.toml
systemctl reload-or-restart dbweir
expect "the last release attaches" gate .attached
old=$(daemon)

# With nobody to answer, a question about the config would fail the upgrade.
dpkg --install /test/new.deb </dev/null >/dev/null
expect "an upgrade keeps the gate" daemon_is_not "$old"
expect "and runs the new version" status ".version == \"$(dpkg-deb --field /test/new.deb Version)\""
expect "other services are scheduled as before" \
    not grep -w cpu /sys/fs/cgroup/system.slice/cgroup.subtree_control
expect "doctor is content" dbweir doctor

# Emulated clients are too slow to outrun the automatic limit.
dbweir set limit=2
load --connect --client=150 --jobs=150 --file=/tmp/long
expect "a storm is shed" grep 'dbweir: the server is overloaded' /tmp/load
calm
dbweir reload
old=$(daemon)
echo "${SECONDS}s: the database restarts"
systemctl restart postgresql@15-main
psql -c 'SELECT 1' >/dev/null
expect "the gate follows a restart of the database" gate '.attached and .shed > 0'
[ "$(daemon)" = "$old" ]

load --client=6 --file=/tmp/long
load --client=1 --rate=20 --file=/tmp/short
expect "long statements yield" some_yield
systemctl stop dbweir
not some_yield
systemctl start dbweir
expect "and again after a restart" some_yield
dbweir set mode=observe
expect "but not in observe mode" not some_yield

old=$(daemon)
kill -STOP "$old"
expect "the watchdog replaces a hung daemon" daemon_is_not "$old"
expect "which stays off" gate '.mode == "observe"'
calm

dbweir set mode=enforce refuse=statements
load --client=24 --file=/tmp/long
expect "a pool's surplus is refused" grep 'canceling statement due to user request' /tmp/load
expect "and counted" gate '.statements | .refused + .cancelled > 0'
calm
expect "why has a history" test -n "$(dbweir why --json | jq '.episodes[]')"

systemd-run --quiet --unit=backup --property=Slice=batch.slice sleep infinity
printf '[[gate.class]]\nname = "backup"\ncgroups = ["batch.slice/backup.service"]\nelastic = true\n' \
    >>/etc/dbweir/dbweir.toml
dbweir reload
expect "an elastic job in its own slice gets a quota" \
    grep '^[0-9]' /sys/fs/cgroup/batch.slice/backup.service/cpu.max
expect "which leaves other services as they were" \
    not grep -w cpu /sys/fs/cgroup/system.slice/cgroup.subtree_control
systemctl stop backup

echo "${SECONDS}s: the manual's commands"
bash -ex /test/manual.sh >/dev/null
dbweir check /etc/dbweir/dbweir.toml
journalctl --no-pager -u dbweir -p warning >/dev/null

dpkg --purge dbweir >/dev/null
expect "a purge leaves no process" not pgrep 'dbweir|weight-guardian'
expect "and no file" not ls -d /etc/dbweir/* /var/lib/dbweir
expect "the database still answers" psql -c 'SELECT 1'

dpkg --install /test/new.deb >/dev/null
expect "a first install runs, with no gate" status '.gates == []'
dpkg --purge dbweir >/dev/null
expect "and its purge leaves no config" test ! -e /etc/dbweir
