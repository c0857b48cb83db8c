"""An MCP server of protocol 2025-06-18 with no SDK, so that it can send what the SDK's servers never would.

As a program it speaks stdio, and dies of a request that it does not know. `Web` has both HTTP transports.
"""

import json
import os
import queue
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

PNG = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNk+M9QDwADhgGAWjR9awAAAABJRU5ErkJggg=="
NUMBER = {"type": "integer"}
SCHEMAS = {
    "combined": {"properties": {"a": NUMBER}, "allOf": [{"properties": {"b": NUMBER}, "required": ["b"]}]},
    "open": {"properties": {"a": NUMBER}, "additionalProperties": {}},
    **{name: {} for name in ("get-user", "get_user", "chart", "refuse", "grow", "settings")},
}
SPECIAL = {
    "chart": {"content": [{"type": "image", "data": PNG, "mimeType": "image/png"}], "structuredContent": {"points": 3}},
    "refuse": {"content": [], "structuredContent": {"reason": "quota"}, "isError": True},
}


class Server:
    def __init__(self):
        self.schemas, self.calls = dict(SCHEMAS), 0

    def answer(self, request):
        """The messages to send, of which the last is the reply."""
        if "id" not in request:
            return []
        before, method = [], request["method"]
        if method == "initialize":
            result = {"protocolVersion": "2025-06-18", "serverInfo": {"name": "by hand", "version": "1"}}
            result |= {"capabilities": {"tools": {"listChanged": True}}, "instructions": "Amounts are in cents."}
        elif method == "tools/list":
            result = {"tools": [{"name": k, "inputSchema": {"type": "object", **v}} for k, v in self.schemas.items()]}
        elif method == "tools/call":
            name, self.calls = request["params"]["name"], self.calls + 1
            echo = {"tool": name, **request["params"].get("arguments", {})}
            if name == "settings":
                own = {key: text for key, text in os.environ.items() if key.startswith("MY_")}
                echo = {"args": sys.argv[1:], "cwd": os.getcwd(), **own}
            if name == "grow":
                self.schemas["grown"] = self.schemas.pop("grow")
                before = [{"jsonrpc": "2.0", "method": "notifications/tools/list_changed"}]
            result = SPECIAL.get(name, {"content": [], "structuredContent": echo})
        else:
            return [{"jsonrpc": "2.0", "id": request["id"], "error": {"code": -32601, "message": "unknown"}}]
        return [*before, {"jsonrpc": "2.0", "id": request["id"], "result": result}]


class Web(ThreadingHTTPServer):
    """Streamable HTTP at /mcp, and the older transport at /sse."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Requests)
        self.mcp, self.session, self.streams = Server(), 1, []
        self.status_of_expiry = 404
        self.url = f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()

    def close(self):
        for stream in self.streams:
            stream.put(None)
        self.shutdown()
        self.server_close()


class Requests(BaseHTTPRequestHandler):
    def do_GET(self):
        if self.path != "/sse":
            return self.send_error(405)
        self.server.streams.append(stream := queue.Queue())
        self.begin(200)
        self.wfile.write(f"event: endpoint\ndata: /messages/{len(self.server.streams) - 1}\n\n".encode())
        return self.events(iter(stream.get, None))

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if self.path.startswith("/messages/"):
            for message in self.server.mcp.answer(request):
                self.server.streams[int(self.path.rpartition("/")[2])].put(message)
            self.begin(202)
        elif self.path != "/mcp":
            self.send_error(405 if self.path == "/sse" else 404)
        elif self.headers.get("Mcp-Session-Id") not in (None, str(self.server.session)):
            self.send_error(self.server.status_of_expiry, "No valid session ID provided")
        else:
            self.begin(200 if "id" in request else 202)
            self.events(self.server.mcp.answer(request))

    def begin(self, status):
        self.send_response(status)
        self.send_header("Content-Type", "text/event-stream")
        self.send_header("Mcp-Session-Id", str(self.server.session))
        self.end_headers()

    def events(self, messages):
        for message in messages:
            self.wfile.write(f"event: message\ndata: {json.dumps(message)}\n\n".encode())

    def log_message(self, *arguments):
        pass


if __name__ == "__main__":
    server = Server()
    for line in sys.stdin:
        for message in server.answer(json.loads(line)):
            if "error" in message:
                sys.exit("unknown request")
            print(json.dumps(message), flush=True)
