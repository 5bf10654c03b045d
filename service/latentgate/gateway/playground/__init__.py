"""The pages at `/` and `/docs`. They are public, and load nothing from elsewhere."""

from pathlib import Path

from fastapi import APIRouter, HTTPException
from fastapi.openapi.docs import get_swagger_ui_html
from fastapi.responses import FileResponse, HTMLResponse
from fastapi_swagger import resources as swagger_ui  # type: ignore[import-untyped]

from latentgate.gateway.middleware.auth import ASSETS

TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".mjs": "text/javascript",
    ".svg": "image/svg+xml",
    ".txt": "text/plain",
}
FILES = {
    path.relative_to(folder).as_posix(): path
    for folder in (Path(__file__).parent, Path(swagger_ui.__file__).parent)
    for path in folder.rglob("*")
    if path.suffix in TYPES
}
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


@router.get("/docs")
async def docs() -> HTMLResponse:
    return get_swagger_ui_html(
        openapi_url="openapi.json",
        title="latentgate's API",
        swagger_js_url=f".{ASSETS}swagger-ui-bundle.js",
        swagger_css_url=f".{ASSETS}swagger-ui.css",
        swagger_favicon_url=f".{ASSETS}icon.svg",
    )


@router.get(ASSETS + "{name:path}")
async def asset(name: str) -> FileResponse:
    if not (path := FILES.get(name)):
        raise HTTPException(404)
    return FileResponse(path, headers=HEADERS, media_type=TYPES[path.suffix])
