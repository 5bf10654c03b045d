"""A Redis client from a URL, which may name Sentinels in place of a server."""

from typing import Any
from urllib.parse import unquote, urlsplit

from redis import ConnectionPool, Redis, Sentinel
from redis.backoff import NoBackoff
from redis.connection import parse_url
from redis.retry import Retry

TIMEOUT = 3.0  # longer than any `wait`
SENTINEL_PORT = 26379
OPTIONS: dict[str, Any] = {
    "decode_responses": True,
    "legacy_responses": False,  # replies have one shape, whatever the `protocol`
    "socket_timeout": TIMEOUT,
    "socket_connect_timeout": TIMEOUT,
    "retry": Retry(NoBackoff(), 0),  # callers know which operations may be repeated
}


def connect(url: str) -> Redis:
    """Takes redis-py's URLs, and `redis[s]+sentinel://[LOGIN@]HOST[:PORT],.../NAME[/DB]`."""
    parts = urlsplit(url)
    if not parts.scheme.endswith("+sentinel"):
        return Redis(connection_pool=ConnectionPool.from_url(url, **OPTIONS))
    login, _, hosts = parts.netloc.rpartition("@")
    name, _, db = parts.path.strip("/").partition("/")
    addresses = [urlsplit(f"//{host}") for host in hosts.split(",")]
    if not (name and all(address.hostname for address in addresses)):
        raise ValueError("a Sentinel URL needs hosts and the primary's name")
    scheme = parts.scheme.removesuffix("+sentinel")
    options = OPTIONS | parse_url(f"{scheme}://{login}@/{db}?{parts.query}")
    options["ssl"] = options.pop("connection_class", None) is not None
    own = {key: options.pop(f"sentinel_{key}", None) for key in ("username", "password")}
    shared = {key: value for key, value in options.items() if key.startswith(("ssl", "socket_"))}
    sentinels = [(str(each.hostname), each.port or SENTINEL_PORT) for each in addresses]
    return Sentinel(sentinels, sentinel_kwargs=shared | own).master_for(unquote(name), **options)
