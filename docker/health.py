"""A container's health check: `health.py PORT` asks /healthz, and `health.py PORT rpc` a chain."""

import sys
from http.client import HTTPConnection

connection = HTTPConnection("127.0.0.1", int(sys.argv[1]), timeout=8)
if sys.argv[2:] == ["rpc"]:
    call = '{"jsonrpc": "2.0", "id": 1, "method": "eth_blockNumber"}'
    connection.request("POST", "/", call, {"Content-Type": "application/json"})
else:
    connection.request("GET", "/healthz")
answer = connection.getresponse()
print(answer.read().decode())
sys.exit(answer.status != 200)
