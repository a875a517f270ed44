"""The other end of `Helper`: commands and replies are lines of JSON."""

import contextlib
import json
import sys


def obey(worker):
    for line in sys.stdin:
        name, *arguments = json.loads(line)
        with contextlib.redirect_stdout(sys.stderr):
            reply = getattr(worker, name)(*arguments)
        print(json.dumps(reply), flush=True)
