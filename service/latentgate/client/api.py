"""A server's API as the commands use it. Whatever goes wrong becomes a `ClientError`."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import httpx2

Json = dict[str, Any]


class ClientError(Exception):
    """The message is one line for the user."""


class Api:
    def __init__(self, url: str, keys: str) -> None:
        url = url.strip().rstrip("/").removesuffix("/v1")
        self._url = url if "://" in url else f"http://{url}"
        key = keys.split(",")[0].strip()  # the server's own variable may list several
        headers = {b"authorization": f"Bearer {key}".encode()} if key else {}
        # A job may wait long in the queue, and the server has its own deadline.
        self._http = httpx2.Client(headers=headers, timeout=httpx2.Timeout(10, read=None))

    def get(self, path: str) -> Json:
        with self._reaching():
            response = self._http.get(self._url + path)
            self._check(response)
            return response.json()

    def stream(self, path: str, body: Json) -> Iterator[Json]:
        """The data of each event. Fields that are `None` are left to the server."""
        with (
            self._reaching(),
            self._http.sse(
                self._url + path, method="POST", json=body | {"stream": True}, max_event_size=None
            ) as events,
        ):
            self._check(events.response)
            for event in events:
                if event.data != "[DONE]":
                    data: Any = event.json()
                    if "error" in data:
                        raise ClientError(data["error"]["message"])
                    yield data

    def _check(self, response: httpx2.Response) -> None:
        if response.status_code == 401:
            raise ClientError("the server wants a valid key: set --api-key or LATENTGATE_API_KEY")
        if not response.is_success:
            response.read()
            try:
                message = response.json()["error"]["message"]
            except (ValueError, LookupError, TypeError):  # a proxy's page, or another server's
                message = f"the server answered {response.status_code}. Check --url."
            raise ClientError(message)

    @contextmanager
    def _reaching(self) -> Iterator[None]:
        try:
            yield
        except httpx2.LocalProtocolError:  # its text would quote the key
            raise ClientError("--api-key holds a character that HTTP cannot carry") from None
        except UnicodeEncodeError:
            raise ClientError("the prompt is not valid UTF-8") from None
        except (httpx2.RemoteProtocolError, httpx2.ReadError):
            raise ClientError("the connection broke before the answer was complete") from None
        except (httpx2.HTTPError, httpx2.InvalidURL, ValueError) as error:
            raise ClientError(
                f"no latentgate answered ({error}). Start `latentgate serve`, or set --url."
            ) from None
