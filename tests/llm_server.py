"""A local HTTP server with vLLM's documented replies and errors. What it says is scripted: no model is involved.

    with LlmServer(lambda request: "some text") as server:   # server.url, server.requests

As a program, `python tests/llm_server.py serve MODEL --port N` stands in for `vllm serve`.
"""

import argparse
import itertools
import json
import os
import re
import sys
import threading
import time
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

DECLARATION = {
    "idea": "a scripted idea",
    "backend": "lsa",
    "issuer": "cta",
    "placement": "fused",
    "sync_scope": "peer",
    "granularity": 4096,
}


@dataclass
class Response:
    body: object
    status: int = 200
    headers: dict = field(default_factory=dict)


def completion(content, finish_reason="stop", **fields):
    choice = {
        "index": 0,
        "message": {"role": "assistant", "content": content, **fields},
        "finish_reason": finish_reason,
    }
    usage = {"prompt_tokens": 1000, "completion_tokens": 100, "total_tokens": 1100}
    return Response({"id": "chatcmpl-0", "object": "chat.completion", "choices": [choice], "usage": usage})


def error(status, message, param=None, headers=None):
    kind = {400: "BadRequestError", 404: "NotFoundError"}.get(status, "InternalServerError")
    body = {"error": {"message": message, "type": kind, "param": param, "code": status}}
    return Response(body, status, headers or {})


def edit(search, replace):
    return f"<<<<<<< SEARCH\n{search}\n=======\n{replace}\n>>>>>>> REPLACE\n"


_numbers = itertools.count(1)


def harmless_edit(prompt):
    """A reply that makes a new kernel, as right as its parent, by adding a constant that nothing uses."""
    file = prompt[prompt.index("# The file to change") :]
    blocks = re.findall(r"// EVOLVE-BLOCK-START[^\n]*\n(.*?)[ \t]*// EVOLVE-BLOCK-END", file, re.DOTALL)
    blocks[0] = f"#define SCRIPTED {next(_numbers)}\n" + re.sub(r"#define SCRIPTED \d+\n", "", blocks[0])
    code = "".join(f"// EVOLVE-BLOCK-START\n{block}// EVOLVE-BLOCK-END\n" for block in blocks)
    return f"```json\n{json.dumps(DECLARATION)}\n```\n```cuda\n{code}```\n"


def scripted(request):
    if "response_format" in request:
        return json.dumps(DECLARATION)
    return harmless_edit(request["messages"][-1]["content"])


class LlmServer(ThreadingHTTPServer):
    """`respond(request)` returns the reply's text, or a Response."""

    request_queue_size = 256

    def __init__(self, respond=scripted, *, models=("test-model",), context=65536, key=None, delay=0.0, port=0):
        super().__init__(("127.0.0.1", port), _Handler)
        self.respond, self.models, self.context, self.key, self.delay = respond, models, context, key, delay
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.requests, self.headers = [], []
        self.closed = False

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.closed = True
        self.shutdown()
        self.server_close()

    def handle_error(self, request, client_address):
        if not self.closed and not isinstance(sys.exception(), ConnectionError):  # a run may stop mid-request
            super().handle_error(request, client_address)

    def answer(self, path, authorization, request):
        if path == "/health":
            return Response("")
        if self.key and authorization != f"Bearer {self.key}":
            return Response({"error": "Unauthorized"}, 401)
        if path == "/v1/models":
            cards = [{"id": name, "owned_by": "vllm", "max_model_len": self.context} for name in self.models]
            return Response({"object": "list", "data": cards})
        if path != "/v1/chat/completions":
            return Response({"detail": "Not Found"}, 404)
        self.requests.append(request)
        time.sleep(self.delay)
        reply = self._refusal(request) or self.respond(request)
        return reply if isinstance(reply, Response) else completion(reply)

    def _refusal(self, request):
        if request["model"] not in self.models:
            return error(404, f"The model `{request['model']}` does not exist.", "model")
        tokens, wanted = (
            sum(len(message["content"]) for message in request["messages"]) // 4,
            request.get("max_tokens", 0),
        )
        if wanted > self.context:
            return error(400, f"max_tokens={wanted} cannot be greater than max_model_len={self.context}.", "max_tokens")
        if tokens + wanted > self.context:
            message = f"This model's maximum context length is {self.context} tokens. However, you requested {wanted}"
            return error(
                400, f"{message} output tokens and your prompt contains {tokens} input tokens.", "input_tokens"
            )
        return None


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self):
        data = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if self.server.closed:  # a kept-alive connection outlives the listening socket
            self.close_connection = True
            return
        self.server.headers.append(dict(self.headers))
        response = self.server.answer(self.path, self.headers.get("Authorization"), json.loads(data or "{}"))
        body = (response.body if isinstance(response.body, str) else json.dumps(response.body)).encode()
        self.send_response(response.status)
        headers = {"Content-Type": "application/json", "Content-Length": len(body), **response.headers}
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    do_GET = do_POST

    def log_message(self, *_):
        pass


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("command", choices=["serve"])
    parser.add_argument("model")
    parser.add_argument("--port", type=int, required=True)
    arguments, _ = parser.parse_known_args()
    if arguments.model == "no/such-model":
        raise SystemExit(f"OSError: {arguments.model} is not a local folder and is not a valid model identifier")
    LlmServer(models=(arguments.model,), key=os.environ.get("VLLM_API_KEY"), port=arguments.port).serve_forever()
