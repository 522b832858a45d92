import os

import redis

assert redis.Redis(os.environ["SERVER"]).ping()
