"""Calls, dictionaries, JSON, sorting and regular expressions, for as many rounds as the argument says."""

import json
import re
import sys


def fibonacci(n: int) -> int:
    return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)


for _ in range(int(sys.argv[1])):
    fibonacci(22)
    table = {str(key): [key, key * 2.5] for key in range(5000)}
    json.loads(json.dumps(table))
    re.findall(r"\d+5", " ".join(sorted(table)))
