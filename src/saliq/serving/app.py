"""The routes."""

import time
from functools import partial

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp

from saliq.serving import anthropic_api, responses_api, tokenizing
from saliq.serving.access import AccessControl
from saliq.serving.errors import ApiError, as_api_error, shortened
from saliq.serving.exchange import Endpoint, Services, look_up
from saliq.serving.replies import ChatAnswer, CompletionAnswer
from saliq.serving.schemas import ChatRequest, CompletionRequest
from saliq.serving.static import page_routes


def build_app(services: Services, api_key: str | None, is_local: bool) -> ASGIApp:
    facts = _Facts(services)
    endpoints = (
        Endpoint("/v1/chat/completions", ChatRequest.parse, ChatAnswer, services),
        Endpoint("/v1/completions", CompletionRequest.parse, CompletionAnswer, services),
        Endpoint(
            "/v1/responses", responses_api.parse_request, responses_api.ResponsesAnswer, services
        ),
        Endpoint(
            "/v1/messages", anthropic_api.parse_request, anthropic_api.AnthropicAnswer, services
        ),
    )
    lookups = (
        ("POST", "/tokenize", tokenizing.tokenize),
        ("POST", "/detokenize", tokenizing.detokenize),
        ("GET", "/tokenizer_info", tokenizing.tokenizer_info),
        ("POST", "/v1/messages/count_tokens", anthropic_api.count_tokens),
    )
    page = page_routes()
    routes = [
        *(Route(endpoint.path, endpoint, methods=["POST"]) for endpoint in endpoints),
        *(
            Route(path, partial(look_up, services, find), methods=[method])
            for method, path, find in lookups
        ),
        Route("/v1/models", facts.models),
        Route("/v1/models/{name:path}", facts.model),
        Route("/health", facts.health),
        Route("/metrics", facts.metrics),
        *page,
    ]
    handlers = dict.fromkeys((HTTPException, ApiError, Exception), _failure)
    app = Starlette(routes=routes, exception_handlers=handlers)
    open_paths = frozenset({"/health", *(route.path for route in page)})
    return AccessControl(app, api_key, is_local, open_paths)


class _Facts:
    def __init__(self, services: Services) -> None:
        self._services = services
        self._model = {
            "id": services.prompts.names[0],
            "object": "model",
            "created": int(time.time()),
            "owned_by": "saliq",
            "max_model_len": services.prompts.context,
            "input_modalities": ["text", "image"] if services.prompts.sees else ["text"],
        }

    async def models(self, _: Request) -> Response:
        return JSONResponse({"object": "list", "data": [self._model]})

    async def model(self, request: Request) -> Response:
        self._services.prompts.require_name(request.path_params["name"])
        return JSONResponse(self._model)

    async def health(self, _: Request) -> Response:
        return JSONResponse({"status": "ok"})

    async def metrics(self, _: Request) -> Response:
        text = generate_latest(self._services.metrics.registry)
        return Response(text, media_type=CONTENT_TYPE_LATEST)


async def _failure(request: Request, error: Exception) -> Response:
    if not isinstance(error, HTTPException):
        return as_api_error(error).response()
    message = f"{error.detail}: {request.method} {shortened(request.scope['path'])}"
    response = ApiError(error.status_code, message).response()
    response.headers.update(error.headers or {})
    return response
