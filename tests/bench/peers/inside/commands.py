"""The other end of `Helper`: commands and replies are lines of JSON."""

import json
import os
import sys


def obey(worker):
    # Whatever the libraries print goes to the log.
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    for line in sys.stdin:
        name, *arguments = json.loads(line)
        print(json.dumps(getattr(worker, name)(*arguments)), file=replies, flush=True)
