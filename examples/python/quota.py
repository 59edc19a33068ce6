"""ASGI middleware for `tower-quota serve`. Copy it, and add it before your authentication, which then runs first.

Run uvicorn with `--no-proxy-headers`, so that the policy file alone says which proxies to trust.

It sends the `identity`, `limits` and `cost` that it finds in `request.state.quota`. A handler sets
`request.state.cost`, such as `{"tokens": 120}`, to its price so far; it is reported each second and at the end.
`request.state.spent` then says whether a stream should stop.

While the service is down, every request gets a 503, or with `fail_open` goes through unlimited. A request that
cannot be settled keeps what it has been charged.
"""

import asyncio
import logging
import os
from typing import Any

import httpx
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send


class Quota:
    def __init__(self, app: ASGIApp, url: str = "http://127.0.0.1:8429", fail_open: bool = False) -> None:
        self.app, self.fail_open = app, fail_open
        token = {"tower-quota-token": os.environ.get("TOWER_QUOTA_TOKEN", "").strip()}
        # Requests in a policy's queue must not use up a pool, and the timeout has to outlast `max_wait`.
        self.client = httpx.AsyncClient(base_url=url, headers=token, timeout=10, limits=httpx.Limits(), trust_env=False)

    async def call(self, endpoint: str, **fields: Any) -> Any:
        try:
            return (await self.client.post(f"/v1/{endpoint}", json=fields)).raise_for_status().json()
        except httpx.HTTPError as error:
            rejection = error.response if isinstance(error, httpx.HTTPStatusError) else None
            logging.error("tower-quota: %s", rejection.text if rejection else repr(error))
            # A request that the service cannot read must not be a way around it.
            is_admitted = self.fail_open and not (rejection and rejection.is_client_error)
            body = {"status": 503, "reason": "limiter-unavailable"}
            return {"admitted": is_admitted, "headers": {}, "status": 503, "body": body}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self.app(scope, receive, send)
        state, headers = scope.setdefault("state", {}), dict[str, list[str]]()
        for name, value in scope["headers"]:
            headers.setdefault(name.decode(), []).append(value.decode(errors="replace"))
        path = (scope["raw_path"] + b"?" + scope["query_string"]).decode(errors="replace")
        ip, _ = scope.get("client") or ("127.0.0.1", 0)  # A Unix socket has none.
        request = {"method": scope.get("method", "GET"), "path": path, "ip": ip, "headers": headers}
        decision = await self.call("admit", **request, **state.get("quota", {}))
        if not decision["admitted"]:
            return await JSONResponse(decision["body"], decision["status"], decision["headers"])(scope, receive, send)
        permit, status, state["spent"] = decision.get("permit"), None, False

        async def renew() -> None:
            while permit:
                await asyncio.sleep(1)
                cost = state.get("cost") if status else None
                state["spent"] = (await self.call("renew", permit=permit, status=status, cost=cost)).get("spent")

        async def settle() -> None:
            nonlocal permit
            ending, permit = permit, None
            if ending:
                renewing.cancel()
                await asyncio.shield(self.call("settle", permit=ending, status=status, cost=state.get("cost")))

        async def watch(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status, added = message["status"], httpx.Headers(decision["headers"]).raw
                message = {**message, "headers": [*message.get("headers", []), *added]}
            elif message["type"] == "http.response.body" and not message.get("more_body"):
                await settle()  # Before the end, so that the caller's next request finds its slot free.
            await send(message)

        if permit:
            renewing = asyncio.create_task(renew())
        try:
            await self.app(scope, receive, watch)
        except Exception:
            status = status or 500
            raise
        finally:
            await settle()
