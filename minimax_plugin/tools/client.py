"""An OpenAI server, reached through the official client, with a limit on each reply's time and size."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from multiprocessing.pool import ThreadPool
from typing import Any, TypeVar
from urllib.parse import urlsplit

import openai

from .arguments import ANSWER_SECONDS
from .deadline import within
from .errors import CannotRun, first_line
from .keys import KEY_FLAG, Key
from .replies import Incomplete, require_complete

T = TypeVar("T")
Item = TypeVar("Item")

SENT_HEADERS = ("host", "accept", "content-", "connection", "user-agent", "x-stainless-")
"""Prefixes. Other headers are dropped: the `openai` client fills them from variables meant for OpenAI."""
REPLY_MIB = 4
REFUSALS = (openai.BadRequestError, openai.UnprocessableEntityError)
KEY_REFUSALS = (openai.AuthenticationError, openai.PermissionDeniedError)
SILENCES = (TimeoutError, openai.APIConnectionError)
MALFORMED = (
    openai.APIResponseValidationError,
    LookupError,
    TypeError,
    AttributeError,
    ValueError,
    RecursionError,
)
"""What reading a reply of another shape raises."""


class TooLarge(Exception):
    """A reply passed its limit."""


def connect(
    url: str, seconds: float = ANSWER_SECONDS, key: Key | None = None, reply_mib: int = REPLY_MIB
) -> openai.OpenAI:
    try:
        parts = urlsplit(url.strip() if "://" in url else f"http://{url.strip()}")
        usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        usable = False
    if not usable or parts.username or parts.query:
        raise CannotRun(f"the URL must look like http://HOST:PORT; for a key, use {KEY_FLAG}")
    through_proxies = parts.hostname not in ("127.0.0.1", "localhost", "::1")
    hooks = {
        "request": [lambda request: _set_headers(request, key)],
        "response": [lambda response: _limit(response, reply_mib)],
    }
    try:
        return openai.OpenAI(
            base_url=parts._replace(path=parts.path.rstrip("/") or "/v1").geturl(),
            api_key="unused",
            timeout=seconds,
            max_retries=0,
            default_headers={"Connection": "close"},  # A server may close an idle one just as it is reused.
            http_client=openai.DefaultHttpxClient(
                trust_env=through_proxies, follow_redirects=False, event_hooks=hooks
            ),
        )
    except Exception as error:  # Its HTTP library, and so these errors, differ with the client's version.
        raise CannotRun(f"the URL or a proxy variable cannot be used ({first_line(error)})") from None


def _set_headers(request: Any, key: Key | None) -> None:
    for name in [name for name in request.headers if not name.lower().startswith(SENT_HEADERS)]:
        del request.headers[name]
    if key:
        request.headers["Authorization"] = f"Bearer {key.value}"


def _limit(response: Any, mib: int) -> None:
    """Every way to read a body goes through `iter_bytes`, which has already decompressed it."""
    chunks = response.iter_bytes

    def limited(*args: Any, **kwargs: Any) -> Iterator[bytes]:
        size = 0
        for chunk in chunks(*args, **kwargs):
            if (size := size + len(chunk)) > mib * 2**20:
                response.close()
                raise TooLarge(f"the reply passed the limit of {mib} MiB")
            yield chunk

    response.iter_bytes = limited


def reply(seconds: float, request: Callable[[], T]) -> T:
    try:
        return within(seconds, request)
    except openai.APIConnectionError as error:
        if isinstance(error.__cause__, TooLarge):  # Older clients wrap every error.
            raise error.__cause__ from None
        raise


def unbroken(stream: Iterable[T]) -> Iterator[T]:
    """The items of a stream. If its connection fails on the way, that is raised as `Incomplete`."""
    try:
        yield from stream
    except TooLarge:
        raise
    except Exception as error:
        if "Timeout" in type(error).__name__:
            raise TimeoutError from None
        # The client lets its HTTP library's errors through, which differ by version.
        raise Incomplete(f"the stream broke off with {first_line(error)}") from None


def metrics_page(client: openai.OpenAI, seconds: float) -> str:
    """The server's Prometheus page, or nothing if it has none to give."""
    url = str(client.base_url).rstrip("/").removesuffix("/v1") + "/metrics"
    try:
        return str(reply(seconds, lambda: client.get(url, cast_to=str)))
    except (openai.APIError, TimeoutError, TooLarge, *MALFORMED):
        return ""


def complaint(error: openai.APIError) -> str:
    """In the server's own words, which the client's message has only if they are in OpenAI's format."""
    if isinstance(error, openai.APIStatusError):
        if error.response.is_redirect:
            return f"HTTP {error.status_code}: it redirects to {error.response.headers.get('location')}"
        return f"HTTP {error.status_code}: {str(error.body or '')[:300]}"
    return error.message[:300]


def silence(error: Exception, seconds: float) -> str:
    if isinstance(error, TimeoutError | openai.APITimeoutError):
        return f"gave no answer in {seconds:g} s"
    return f"does not answer ({error.__cause__ or error})"


@contextlib.contextmanager
def reaching(client: openai.OpenAI, seconds: float) -> Iterator[None]:
    """Says why a server that someone else started cannot be asked."""
    try:
        yield
    except KEY_REFUSALS as error:
        what = "refused the key" if "Authorization" in error.request.headers else "wants a key"
        how = f"put its key in a variable, and name that variable with {KEY_FLAG} NAME"
        raise CannotRun(f"{client.base_url} {what} (HTTP {error.status_code}): {how}") from None
    except SILENCES as error:
        raise CannotRun(f"{client.base_url} {silence(error, seconds)}") from None
    except TooLarge as error:
        raise CannotRun(f"{client.base_url}: {error}") from None


def listed_models(client: openai.OpenAI, seconds: float) -> tuple[dict[str, dict[str, Any]], str]:
    """What the server says of each model, and how to put that in a message."""
    try:
        listed = [model.to_dict(warnings=False) for model in reply(seconds, client.models.list).data]
        models = {str(model["id"]): model for model in listed if isinstance(model.get("id"), str)}
    except KEY_REFUSALS:
        raise
    except openai.APIStatusError as error:
        if error.response.is_redirect:
            raise CannotRun(
                f"{client.base_url} answers {complaint(error)}; give the server's own URL"
            ) from None
        doubt = "is the URL right" if error.status_code in (404, 405) else "is it ready"
        return {}, f"answers HTTP {error.status_code} for its list of models: {doubt}? If so"
    except MALFORMED:
        models = {}
    if not models:
        return {}, "gives no list of models: is the URL right? If so"
    return models, f"lists {', '.join(models)}"


def stated_context(model: dict[str, Any]) -> int | None:
    text = str(model.get("max_model_len"))
    return int(text) if text.isdecimal() and len(text) < 12 else None


@dataclass
class Endpoint:
    client: openai.OpenAI
    model: str
    seconds: float

    def complete(self, prompt: str | list[int], **fields: Any) -> Any:
        """As plain JSON. The client's types would take longer over 128K tokens than the server does."""
        body = {"model": self.model, "prompt": prompt, **fields}
        said: Any = reply(self.seconds, lambda: self.client.post("/completions", body=body, cast_to=object))
        require_complete(body, [said])
        return said

    def stream(self, read: Callable[[Iterator[str]], T], prompt: str, **fields: Any) -> T:
        """Hands `read` the lines of a streamed completion as they come."""

        def request() -> T:
            create = self.client.completions.with_streaming_response.create
            with create(model=self.model, prompt=prompt, stream=True, extra_body=fields) as response:
                return read(unbroken(response.iter_lines()))

        return reply(self.seconds, request)

    def takes(self, **fields: Any) -> bool:
        try:
            self.complete("Hello", max_tokens=1, temperature=0, **fields)
        except REFUSALS:
            return False
        return True


def find_model(client: openai.OpenAI, name: str | None, seconds: float) -> tuple[str, dict[str, Any]]:
    """The model that is named, or else the only one, and what the server says of it."""
    models, listing = listed_models(client, seconds)
    if name is None and len(models) != 1:
        raise CannotRun(f"{client.base_url} {listing}; name the model with --model")
    name = name or next(iter(models))
    try:  # Some servers answer under names that they do not list.
        Endpoint(client, name, seconds).complete("Hello", max_tokens=1, temperature=0)
    except KEY_REFUSALS:
        raise
    except (openai.InternalServerError, openai.BadRequestError, Incomplete, *MALFORMED):
        pass  # What comes next reports it.
    except openai.APIStatusError as error:
        where = client.base_url
        if error.status_code == 404 and models and name not in models:
            raise CannotRun(f"{where} has no model {name!r}; it {listing}") from None
        raise CannotRun(f"{where}completions for {name!r} answers {complaint(error)}") from None
    return name, models.get(name, {})


def together(ask: Callable[[Item], T], items: Iterable[Item]) -> list[T]:
    items = list(items)
    with ThreadPool(len(items)) as pool:  # After Ctrl-C, nothing waits for these threads.
        return pool.map(ask, items, chunksize=1)
