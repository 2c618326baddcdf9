"""The tools' one HTTP client: the official `openai` client, with limits on each reply's time and size.

Callers see blocking calls. Underneath, requests run on an event loop, because only there can a whole request
be cancelled: a socket's own timeout starts again with every byte that arrives.
"""

import asyncio
import functools
import threading
import time
from collections.abc import AsyncIterable, AsyncIterator, Awaitable
from typing import Any, TypeVar
from urllib.parse import urlsplit

import openai

from .arguments import ANSWER_SECONDS, KEY_FLAG
from .errors import CannotRun, first_line
from .replies import BadReply

T = TypeVar("T")

SENT_HEADERS = ("host", "accept", "content-", "connection", "user-agent", "x-stainless-")
"""Prefixes. Other headers are dropped: the `openai` client fills them from variables meant for OpenAI."""
REPLY_MIB = 4


class NoReply(CannotRun):
    """The server cannot be used: it is down, too slow, refuses our key, redirects, or sends too much."""


class HttpError(BadReply):
    def __init__(self, status: int, body: object) -> None:
        super().__init__(f"HTTP {status}: {str(body or '')[:300]}")
        self.status = status


class Rejected(HttpError):
    """The server does not accept the request, as when it does not know one of its fields."""


@functools.cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """It has its own thread, so that signals interrupt the waiting caller and never the loop."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="http-client", daemon=True).start()
    return loop


class Client:
    """Requests to one server. Several threads may share it."""

    def __init__(
        self, url: str, seconds: float = ANSWER_SECONDS, key: str | None = None, reply_mib: int = REPLY_MIB
    ) -> None:
        self.seconds, self._key, self._reply_mib = seconds, key, reply_mib
        self._loop, url = _event_loop(), _api_url(url)
        try:
            http = openai.DefaultAsyncHttpxClient(
                trust_env=urlsplit(url).hostname not in ("127.0.0.1", "localhost", "::1"),  # For proxies.
                follow_redirects=False,
                event_hooks={"request": [self._set_headers], "response": [self._limit_size]},
            )
            self.api = openai.AsyncOpenAI(
                base_url=url, api_key="unused", timeout=None, max_retries=0, http_client=http
            )
        except Exception as error:  # The type depends on the HTTP library, which differs by `openai` version.
            raise CannotRun(f"the URL or a proxy variable cannot be used ({first_line(error)})") from None
        self.url = str(self.api.base_url)

    def run(self, request: Awaitable[T]) -> T:
        """Wait for a request made with `self.api`. A failure raises `NoReply` or `BadReply`."""

        async def in_time() -> T:
            async with asyncio.timeout(self.seconds):
                return await request

        future = asyncio.run_coroutine_threadsafe(in_time(), self._loop)
        try:
            return future.result()
        except TimeoutError as error:
            raise NoReply(f"{self.url} gave no answer in {self.seconds:g} s") from error
        except openai.APIStatusError as error:
            raise self._status_error(error) from None
        except openai.APIError as error:
            if isinstance(error.__cause__, NoReply):  # Older clients wrap every error.
                raise error.__cause__ from None
            raise NoReply(f"{self.url} does not answer ({error.__cause__ or error})") from None
        finally:
            future.cancel()  # For Ctrl-C. It does nothing to a request that has ended.

    def page(self, path: str, body: object = None) -> str:
        """GET a path outside `/v1`, such as `/metrics`. With a body, POST it as JSON."""
        url = self.url.rstrip("/").removesuffix("/v1") + path
        if body is None:
            return self.run(self.api.get(url, cast_to=str))
        return self.run(self.api.post(url, body=body, cast_to=str))

    def timed_lines(self, request: dict[str, Any]) -> list[tuple[float, str]]:
        """The lines of a streamed completion, each with the milliseconds from the request to its arrival."""

        async def read() -> list[tuple[float, str]]:
            start = time.perf_counter()
            # As `extra_body`, the prompt skips the client's slow check of each token against its types.
            create = self.api.completions.with_streaming_response.create
            async with create(model=request["model"], prompt="", stream=True, extra_body=request) as response:
                return await collect(
                    (1000 * (time.perf_counter() - start), line) async for line in response.iter_lines()
                )

        return self.run(read())

    def _status_error(self, error: openai.APIStatusError) -> Exception:
        status = error.status_code
        if status in (401, 403):
            what = "refused the key" if self._key else "wants a key"
            how = f"put its key in a variable, and name that variable with {KEY_FLAG} NAME"
            return NoReply(f"{self.url} {what} (HTTP {status}): {how}")
        if error.response.is_redirect:
            target = error.response.headers.get("location")
            return NoReply(f"{self.url} redirects to {target}; give the server's own URL")
        return (Rejected if status in (400, 422) else HttpError)(status, error.body)

    async def _set_headers(self, request: Any) -> None:
        for name in [name for name in request.headers if not name.lower().startswith(SENT_HEADERS)]:
            del request.headers[name]
        request.headers["Connection"] = "close"  # A server may close an idle connection just as we reuse it.
        if self._key:
            request.headers["Authorization"] = f"Bearer {self._key}"

    async def _limit_size(self, response: Any) -> None:
        """Every way to read a body goes through `aiter_bytes`, which has already decompressed it."""
        chunks = response.aiter_bytes

        async def limited(*args: Any, **kwargs: Any) -> AsyncIterator[bytes]:
            size = 0
            async for chunk in chunks(*args, **kwargs):
                if (size := size + len(chunk)) > self._reply_mib * 2**20:
                    await response.aclose()
                    raise NoReply(f"a reply from {self.url} passed the limit of {self._reply_mib} MiB")
                yield chunk

        response.aiter_bytes = limited


def _api_url(typed: str) -> str:
    """The URL that the user typed, with `http://` and `/v1` added where they were left out."""
    try:
        parts = urlsplit(typed.strip() if "://" in typed else f"http://{typed.strip()}")
        usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        usable = False
    if not usable or parts.username or parts.query:
        raise CannotRun(f"the URL must look like http://HOST:PORT; for a key, use {KEY_FLAG}")
    return parts._replace(path=parts.path.rstrip("/") or "/v1").geturl()


async def collect(stream: AsyncIterable[T]) -> list[T]:
    """All the items of a stream. If its connection fails on the way, raise `BadReply`."""
    try:
        return [item async for item in stream]
    except NoReply:
        raise
    except Exception as error:  # The type depends on the HTTP library, which differs by `openai` version.
        raise BadReply(f"the stream broke off with {first_line(error)}") from None
