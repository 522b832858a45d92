import os

import redis

assert redis.Redis(os.environ["SERVER"]).get("key") is None
