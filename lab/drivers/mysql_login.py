"""PyMySQL's way to the lab's MariaDB or MySQL."""

import os

import pymysql


def connect(tls, **more):
    return pymysql.connect(
        host=os.environ["SERVER"],
        user="lab",
        password=os.environ["MYSQL_PWD"],
        database="lab",
        autocommit=True,
        ssl={"check_hostname": False} if tls else None,
        **more,
    )
