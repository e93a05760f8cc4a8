"""The real page on loopback, in front of an API that says what a test has scripted."""

import asyncio
import json
import threading
from contextlib import contextmanager

import uvicorn
from starlette.applications import Starlette
from starlette.responses import JSONResponse, StreamingResponse
from starlette.routing import Route

from saliq.serving.listening import listen, url_of
from saliq.serving.static import page_routes


def refusal(status, message, code=None):
    return JSONResponse({"error": {"message": message, "code": code}}, status)


class StandIn:
    """A reply is a refusal, or steps: text, a delta, an event to wait for, or raw bytes.

    With none scripted, it says "Fine." One character of a message is one token of the context.
    """

    def __init__(self, url):
        self.url = url
        self.reset()

    def reset(self):
        self.name, self.context, self.modalities = "stand-in", 4096, ["text", "image"]
        self.is_down = False
        self.replies, self.requests = [], []

    def say(self, *steps):
        self.replies.append(steps)

    def texts_sent(self):
        return [message["content"] for message in self.requests[-1]["messages"]]

    async def models(self, _):
        if self.is_down:
            return JSONResponse("Bad gateway", 502)
        facts = {"max_model_len": self.context, "input_modalities": self.modalities}
        return JSONResponse({"data": [{"id": self.name, **facts}]})

    async def chat(self, request):
        body = await request.json()
        self.requests.append(body)
        if body["model"] != self.name:
            return refusal(404, "No such model.", "model_not_found")
        prompt = sum(map(len, self.texts_sent()))
        if prompt + body.get("max_tokens", 1) > self.context:
            return refusal(400, "Too long.", "context_length_exceeded")
        reply = self.replies.pop(0) if self.replies else ["Fine."]
        if isinstance(reply, JSONResponse):
            return reply
        return StreamingResponse(self._events(reply, prompt), media_type="text/event-stream")

    async def _events(self, steps, prompt):
        written = 0
        for step in steps:
            if isinstance(step, threading.Event):
                while not step.is_set():
                    await asyncio.sleep(0.01)
            elif isinstance(step, bytes):
                yield step
            else:
                delta = {"content": step} if isinstance(step, str) else step
                written += len(delta.get("content", ""))
                yield _event(choices=[{"delta": delta}])
        reason = "length" if prompt + written >= self.context else "stop"
        yield _event(choices=[{"delta": {}, "finish_reason": reason}])
        usage = {"completion_tokens": written, "total_tokens": prompt + written}
        yield _event(choices=[], usage=usage)
        yield "data: [DONE]\n\n"


def _event(**chunk):
    return f"data: {json.dumps(chunk)}\n\n"


@contextmanager
def standing_in():
    with listen("127.0.0.1", 0) as listener:
        stand_in = StandIn(url_of(listener))
        routes = [
            Route("/v1/models", stand_in.models),
            Route("/v1/chat/completions", stand_in.chat, methods=["POST"]),
            *page_routes(),
        ]
        app = Starlette(routes=routes)
        config = uvicorn.Config(app, ws="none", lifespan="off", log_level="warning")
        server = uvicorn.Server(config)
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        try:
            yield stand_in
        finally:
            server.should_exit = server.force_exit = True
            thread.join()
