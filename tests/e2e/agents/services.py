"""Mocks of vendors' APIs and an npm registry on port 443: `services.py CERTIFICATE KEY PACKAGES`.

Prints `listening`, then a line of JSON for each request, with every key that it carried.
Each model asks for one shell command, and ends its turn once it has the result.
"""

import base64
import hashlib
import json
import ssl
import struct
import sys
import tarfile
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, unquote, urlsplit

COMMAND = "echo written by the agent > done.txt"
SHELL_CALL = {"command": COMMAND, "description": "Write the file"}
LAST_WORDS = "The task is finished."
WEBSOCKET_GUID = "258EAFA5-E914-47DA-95CA-C5AB0DC85B11"
TEXT, CLOSE = 1, 8
KEY_HEADERS = ["authorization", "x-api-key", "x-goog-api-key"]
REGISTRY = "npm.example.test"
PACKAGES = Path(sys.argv[3])


def packument(name):
    """Of the tarballs that `npm pack` wrote."""
    versions = {}
    for path in PACKAGES.glob(name.lstrip("@").replace("/", "-") + "-[0-9]*.tgz"):
        with tarfile.open(path) as tarball:
            entry = next(each for each in tarball if each.name == "package/package.json")
            manifest = json.load(tarball.extractfile(entry))
        manifest["dist"] = {"tarball": f"https://{REGISTRY}/{path.name}"}
        versions[manifest["version"]] = manifest
    latest = min(versions, key=len, default=None)
    return latest and {"name": name, "dist-tags": {"latest": latest}, "versions": versions}


def claude_events(request):
    shell = next((it["name"] for it in request.get("tools", []) if it["name"].lower() == "bash"), 0)
    contents = [message["content"] for message in request["messages"]]
    blocks = [block for content in contents if isinstance(content, list) for block in content]
    if shell and not any(block["type"] == "tool_result" for block in blocks):
        block = {"type": "tool_use", "id": "toolu_1", "name": shell, "input": {}}
        delta = {"type": "input_json_delta", "partial_json": json.dumps(SHELL_CALL)}
        stop_reason = "tool_use"
    else:
        block = {"type": "text", "text": ""}
        delta = {"type": "text_delta", "text": LAST_WORDS}
        stop_reason = "end_turn"
    usage = {"input_tokens": 1, "output_tokens": 1}
    message = {"id": f"msg_{stop_reason}", "type": "message", "role": "assistant", "content": []}
    return [
        {"type": "message_start", "message": message | {"model": request["model"], "usage": usage}},
        {"type": "content_block_start", "index": 0, "content_block": block},
        {"type": "content_block_delta", "index": 0, "delta": delta},
        {"type": "content_block_stop", "index": 0},
        {"type": "message_delta", "delta": {"stop_reason": stop_reason}, "usage": usage},
        {"type": "message_stop"},
    ]


def codex_events(request):
    if request.get("generate") is False:  # Codex warms its connection up.
        items = []
    elif any(item.get("type") == "function_call_output" for item in request["input"]):
        content = [{"type": "output_text", "text": LAST_WORDS}]
        items = [{"type": "message", "id": "msg_1", "role": "assistant", "content": content}]
    else:
        call = {"name": "exec_command", "arguments": json.dumps({"cmd": COMMAND})}
        items = [{"type": "function_call", "call_id": "call_1"} | call]
    usage = {"input_tokens": 1, "output_tokens": 1, "total_tokens": 2}
    return [
        {"type": "response.created", "response": {"id": "resp_1"}},
        *({"type": "response.output_item.done", "item": item} for item in items),
        {"type": "response.completed", "response": {"id": "resp_1", "usage": usage}},
    ]


def gemini_reply(request):
    parts = [part for content in request["contents"] for part in content["parts"]]
    if "tools" in request and not any("functionResponse" in part for part in parts):
        part = {"functionCall": {"name": "run_shell_command", "args": SHELL_CALL}}
    else:
        part = {"text": LAST_WORDS}
    return {"candidates": [{"content": {"role": "model", "parts": [part]}, "finishReason": "STOP"}]}


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def answer(self):
        body = self.rfile.read(int(self.headers.get("content-length", 0)))
        is_form = self.headers.get_content_type() == "application/x-www-form-urlencoded"
        form = parse_qs(body.decode()) if is_form else {}
        target = f"{self.command} {self.headers['host']}{urlsplit(self.path).path}"
        self.report(target, form)
        if target == "POST api.anthropic.com/v1/messages":
            self.send_events(claude_events(json.loads(body)))
        elif target == "GET api.openai.com/v1/responses":
            self.serve_websocket()
        elif target.endswith(":streamGenerateContent"):
            event = f"data: {json.dumps(gemini_reply(json.loads(body)))}\n\n"
            self.send_body(200, "text/event-stream", event.encode())
        elif target.startswith(f"GET {REGISTRY}/") and target.endswith(".tgz"):
            self.send_body(200, "application/gzip", (PACKAGES / self.path[1:]).read_bytes())
        elif target.startswith(f"GET {REGISTRY}/") and (found := packument(unquote(self.path[1:]))):
            self.send_json(200, found)
        elif target == "POST slack.com/api/auth.test":
            self.send_json(200, {"ok": True, "user_id": "U1", "bot_id": "B1"})
        elif target == "POST slack.com/api/chat.postMessage":
            self.send_json(200, {"ok": True, "message": {"text": form["text"][0]}})
        elif target.endswith("/hello"):
            self.send_json(200, {})
        else:
            self.send_json(404, {"error": {"type": "not_found_error", "message": target}})

    do_GET = do_HEAD = do_POST = answer

    def report(self, target, form):
        keys = {name: self.headers.get_all(name) for name in KEY_HEADERS}
        keys["token"] = form.get("token")
        keys = [f"{name}: {value}" for name, values in keys.items() for value in values or []]
        # One write, so that the lines of two threads never mix.
        sys.stdout.write(json.dumps({"target": target, "keys": keys}) + "\n")
        sys.stdout.flush()

    def send_json(self, status, value):
        self.send_body(status, "application/json", json.dumps(value).encode())

    def send_events(self, events):
        text = "".join(f"event: {each['type']}\ndata: {json.dumps(each)}\n\n" for each in events)
        self.send_body(200, "text/event-stream", text.encode())

    def send_body(self, status, content_type, body):
        self.send_response(status)
        self.send_header("content-type", content_type)
        self.send_header("content-length", str(len(body)))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def serve_websocket(self):
        digest = hashlib.sha1((self.headers["sec-websocket-key"] + WEBSOCKET_GUID).encode())
        self.send_response(101)
        self.send_header("connection", "upgrade")
        self.send_header("upgrade", "websocket")
        self.send_header("sec-websocket-accept", base64.b64encode(digest.digest()).decode())
        self.end_headers()
        self.close_connection = True
        for message in iter(self.read_text_frame, None):
            for event in codex_events(json.loads(message)):
                payload = json.dumps(event).encode()
                length = len(payload)
                size = bytes([length]) if length < 126 else struct.pack(">BH", 126, length)
                self.wfile.write(bytes([0x80 | TEXT]) + size + payload)

    def read_text_frame(self):
        """The next message, which Codex never fragments, or None at the end."""
        while len(head := self.rfile.read(2)) == 2 and head[0] & 15 != CLOSE:
            length = head[1] & 127
            if length >= 126:
                length = int.from_bytes(self.rfile.read(2 if length == 126 else 8), "big")
            mask = self.rfile.read(4)
            payload = bytes(byte ^ mask[i % 4] for i, byte in enumerate(self.rfile.read(length)))
            if head[0] & 15 == TEXT:
                return payload
        return None

    def log_message(self, *_):
        pass


context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
context.load_cert_chain(*sys.argv[1:3])
server = ThreadingHTTPServer(("0.0.0.0", 443), Handler, bind_and_activate=False)
server.socket = context.wrap_socket(server.socket, server_side=True, do_handshake_on_connect=False)
# Not `server_bind`, which waits for a reverse lookup.
server.socket.bind(server.server_address)
server.socket.listen()
print("listening", flush=True)
server.serve_forever()
