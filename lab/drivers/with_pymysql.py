"""Repeats the dialogue that its argument names, on one connection, and prints `ok` each time.

With no argument, it only connects.
"""

import os
import struct
import sys
import tempfile

import pymysql
from pymysql.constants import CLIENT, COMMAND

from mysql_login import connect

# One row of `0`, for enough CPU time that the request is worth parking.
WORK = os.environ["WORK"]


def rows(sql):
    cursor.execute(sql)
    return list(cursor.fetchall())


def multi_result(turn):
    assert rows(f"{WORK}; DO 1; SELECT seq + {turn} FROM seq_1_to_300") == [(0,)]
    assert cursor.nextset() and cursor.description is None
    assert cursor.nextset()
    assert list(cursor.fetchall()) == [(turn + number,) for number in range(1, 301)]
    assert not cursor.nextset()


def prepared(turn):
    # PyMySQL has no call for the binary protocol, but it frames the packets.
    def until_eof():
        packets = []
        while not (packet := connection._read_packet()).is_eof_packet():
            packets.append(packet.get_all_data())
        return packets

    connection._execute_command(COMMAND.COM_STMT_PREPARE, f"SELECT CONCAT(({WORK}), ?)")
    statement = connection._read_packet().get_all_data()[1:5]
    assert len(until_eof()) == len(until_eof()) == 1
    for number in range(turn, turn + 4):
        # No cursor, one iteration, no nulls, and one parameter that is a 32-bit integer.
        arguments = struct.pack("<BIBBHi", 0, 1, 0, 1, 3, number)
        connection._execute_command(COMMAND.COM_STMT_EXECUTE, statement + arguments)
        until_eof()
        assert [row[3:] for row in until_eof()] == [b"0%d" % number]
    connection._execute_command(COMMAND.COM_STMT_CLOSE, statement)


def load_data(turn):
    with tempfile.NamedTemporaryFile("w", dir=".") as file:
        file.writelines(f"{turn + number}\n" for number in range(1000))
        file.flush()
        assert cursor.execute(f"LOAD DATA LOCAL INFILE '{file.name}' INTO TABLE numbers") == 1000
    assert rows(f"SELECT sum(n) + ({WORK}) FROM numbers") == [(1000 * turn + 499500,)]
    rows("DELETE FROM numbers")


def no_autocommit(turn):
    connection.autocommit(False)
    for end, kept in [(connection.rollback, []), (connection.commit, [(turn,)])]:
        rows(f"INSERT INTO numbers SELECT {turn} + ({WORK})")
        end()
        assert rows(f"SELECT n + ({WORK}) FROM numbers WHERE n = {turn}") == kept


def errors(_):
    try:
        rows(f"INSERT INTO numbers SELECT NULLIF(({WORK}), 0)")
    except pymysql.IntegrityError as error:
        assert error.args[0] == 1048
    else:
        raise AssertionError("the null was accepted")


connection = connect("TLS" in os.environ, local_infile=True, client_flag=CLIENT.MULTI_STATEMENTS)
if len(sys.argv) == 1:
    connection.close()
    sys.exit()

dialogue = globals()[sys.argv[1]]
cursor = connection.cursor()
rows("CREATE TEMPORARY TABLE numbers (n int NOT NULL)")
for turn in range(10**6):
    assert rows(f"SELECT {turn} + ({WORK})") == [(turn,)]
    dialogue(turn)
    print("ok", flush=True)
