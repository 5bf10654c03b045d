"""The page at `/`. It is public; the requests that it makes carry the visitor's key."""

from pathlib import Path

from fastapi import APIRouter, HTTPException
from fastapi.responses import FileResponse

from latentgate.gateway.middleware.auth import ASSETS

FOLDER = Path(__file__).parent
TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}
FILES = {path.name: path for path in FOLDER.iterdir() if path.suffix in TYPES}
HEADERS = {
    "cache-control": "no-cache",
    # Nothing inline runs, and no string can become markup, so a model's output stays text.
    "content-security-policy": "default-src 'self'; img-src 'self' data:; form-action 'none'; "
    "frame-ancestors 'none'; base-uri 'none'; require-trusted-types-for 'script'",
}

router = APIRouter(include_in_schema=False)


@router.get("/")
async def page() -> FileResponse:
    return await asset("index.html")


@router.get(ASSETS + "{name}")
async def asset(name: str) -> FileResponse:
    if not (path := FILES.get(name)):
        raise HTTPException(404)
    return FileResponse(path, headers=HEADERS, media_type=TYPES[path.suffix])
