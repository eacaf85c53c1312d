"""The HTTP ports, which pass on to Triton only what it can survive.

Triton's HTTP library parses a body with a form's content type, which is curl's default, in two
buffers on the stack, and so crashes on 4 MB. Triton also recurses on nested JSON, allocates
whatever a shape asks for, and reads a whole body before it checks anything.
"""

import asyncio
import logging
import math
from collections.abc import Iterator, Mapping
from contextlib import AsyncExitStack, ExitStack, contextmanager
from functools import partial
from http import HTTPStatus
from pathlib import Path
from threading import Thread
from typing import Annotated

import aiohttp
import msgspec
from aiohttp import web

from covidnets.errors import UsageError
from covidnets.scans.limits import MAX_SLICE_BYTES, MIB
from covidnets.server.endpoints import MAX_HTTP_BYTES

# The length of the JSON with which a body starts. With 0, the body is one file.
_JSON_LENGTH = "Inference-Header-Content-Length"
_REQUEST_HEADERS = (_JSON_LENGTH, "Accept-Encoding")
_RESPONSE_HEADERS = (_JSON_LENGTH, "Content-Encoding", "Content-Type")
# aiohttp's complaints about a malformed request quote it.
_NO_LOG = logging.Logger(__name__, logging.CRITICAL + 1)


class _Tensor(msgspec.Struct):
    shape: Annotated[list[Annotated[int, msgspec.Meta(ge=0)]], msgspec.Meta(max_length=8)]


class _Inference(msgspec.Struct):
    inputs: tuple[_Tensor, ...] = ()


@contextmanager
def gateway(routes: Mapping[tuple[str, int], Path]) -> Iterator[None]:
    """Listen on each host and port, for the Unix socket that it maps to."""
    with asyncio.Runner() as runner, ExitStack() as stack:
        loop, opened = runner.get_loop(), AsyncExitStack()
        stack.callback(lambda: runner.run(opened.aclose()))
        for address, socket_path in routes.items():
            runner.run(_listen(*address, socket_path, opened))
        thread = Thread(target=loop.run_forever)
        thread.start()
        stack.callback(thread.join)
        stack.callback(loop.call_soon_threadsafe, loop.stop)
        yield


async def _listen(host: str, port: int, socket_path: Path, opened: AsyncExitStack) -> None:
    triton = aiohttp.ClientSession(
        "http://triton",
        connector=aiohttp.UnixConnector(str(socket_path), limit=0),
        timeout=aiohttp.ClientTimeout(),
        skip_auto_headers=_REQUEST_HEADERS,
        cookie_jar=aiohttp.DummyCookieJar(),
        auto_decompress=False,
    )
    await opened.enter_async_context(triton)
    application = web.Application(client_max_size=MAX_HTTP_BYTES + 1)
    for method in ("GET", "POST"):
        application.router.add_route(method, "/{path:.*}", partial(_forward, triton))
    runner = web.AppRunner(application, access_log=None, logger=_NO_LOG, shutdown_timeout=2)
    await runner.setup()
    opened.push_async_callback(runner.cleanup)
    try:
        await web.TCPSite(runner, host, port, backlog=1024).start()
    except OSError as error:
        raise UsageError(f"cannot listen on {host}:{port}: {error.strerror}") from error


async def _forward(triton: aiohttp.ClientSession, request: web.Request) -> web.Response:
    limit = MAX_SLICE_BYTES if request.headers.get(_JSON_LENGTH) == "0" else MAX_HTTP_BYTES
    try:
        if (request.content_length or 0) > limit or len(body := await request.read()) > limit:
            raise web.HTTPRequestEntityTooLarge(limit, 0)
        _check_json(body, int(request.headers.get(_JSON_LENGTH, len(body))))
    except web.HTTPRequestEntityTooLarge as error:
        return _refusal(error.status, f"the body is larger than the limit of {limit // MIB} MiB")
    except (ValueError, RecursionError, web.RequestPayloadError) as error:
        advice = f"To send one file as the body, add the header '{_JSON_LENGTH}: 0'"
        return _refusal(HTTPStatus.BAD_REQUEST, f"not an inference request ({error}). {advice}")
    try:
        async with triton.request(
            request.method,
            "/" + request.rel_url.raw_path.lstrip("/"),
            data=body or None,
            headers=_only(_REQUEST_HEADERS, request.headers),
        ) as answer:
            headers = _only(_RESPONSE_HEADERS, answer.headers)
            return web.Response(body=await answer.read(), status=answer.status, headers=headers)
    except aiohttp.ClientError:
        return _refusal(HTTPStatus.SERVICE_UNAVAILABLE, "Triton is restarting or stopping")


def _check_json(body: bytes, length: int) -> None:
    if not 0 <= length <= len(body):
        raise ValueError(f"{_JSON_LENGTH} does not lie within the body")
    if length:
        tensors = msgspec.json.decode(memoryview(body)[:length], type=_Inference).inputs
        if sum(math.prod(tensor.shape) for tensor in tensors) > len(body):
            raise ValueError("the shapes hold more values than the body")


def _only(names: tuple[str, ...], headers: Mapping[str, str]) -> dict[str, str]:
    return {name: headers[name] for name in names if name in headers}


def _refusal(status: int, reason: str) -> web.Response:
    return web.json_response({"error": reason}, status=status)
