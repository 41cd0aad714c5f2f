"""serve.py PORT [UPSTREAM]: answer with the nodes that a request has passed through."""

import os
import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.request import urlopen

port, *upstream = sys.argv[1:]


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        behind = b" " + urlopen(upstream[0], timeout=10).read() if upstream else b""
        self.send_response(200)
        self.end_headers()
        self.wfile.write(os.environ["SLURM_LAUNCH_NODE"].encode() + behind)


ThreadingHTTPServer(("", int(port)), Handler).serve_forever()
