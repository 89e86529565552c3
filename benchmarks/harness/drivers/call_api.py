"""Make the call of Barca's Python API on each line of JSON, and reply with its seconds and answer."""

import inspect
import json
import os
import sys
import time

import barca


def reply_to(name, arguments, keywords):
    """None if this Barca has no such function or keyword."""
    try:
        function = getattr(barca, name)
        inspect.signature(function).bind(*arguments, **keywords)
    except (AttributeError, TypeError):
        return None
    start = time.perf_counter()
    try:
        answer = function(*arguments, **keywords)
    except barca.BarcaError as error:
        return {"error": str(error)}
    return {"seconds": time.perf_counter() - start, "answer": answer}


replies = os.fdopen(os.dup(1), "w")
os.dup2(2, 1)
for line in sys.stdin:
    reply = reply_to(*json.loads(line))
    print(json.dumps(reply, default=lambda frame: frame.to_dict("records")), file=replies, flush=True)
