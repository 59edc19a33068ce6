"""A service under examples/policies/serve.toml: `uvicorn app:app`, with `tower-quota serve` at QUOTA_URL."""

import asyncio
import os
from collections.abc import AsyncIterator

from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response, StreamingResponse
from starlette.routing import Route

from quota import Quota


async def hello(_: Request) -> Response:
    return PlainTextResponse("hello")


async def login(request: Request) -> Response:
    return Response(status_code=200 if await request.body() == b"open sesame" else 401)


async def complete(request: Request) -> Response:
    async def words() -> AsyncIterator[str]:
        for count in range(1, 16):
            if getattr(request.state, "spent", False):
                break
            request.state.cost = {"tokens": count}
            yield "word "
            await asyncio.sleep(0.1)

    return StreamingResponse(words())


routes = [Route("/", hello), Route("/login", login, methods=["POST"]), Route("/complete", complete)]
app = Starlette(routes=routes)
# Behind a proxy that asks the service itself, set BARE.
if "BARE" not in os.environ:
    app.add_middleware(Quota, os.environ.get("QUOTA_URL", "http://127.0.0.1:8429"), "FAIL_OPEN" in os.environ)
