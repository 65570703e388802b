"""The page at /. Its files hold nothing secret, so they need no key; the page's API calls do."""

from pathlib import Path

from starlette.requests import Request
from starlette.responses import Response

TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}
FILES = {
    "/" if file.name == "index.html" else f"/page/{file.name}": file
    for file in Path(__file__).parent.iterdir()
    if file.suffix in TYPES
}
POLICY = (
    "default-src 'self'",
    "img-src 'self' data:",  # attached pictures
    "base-uri 'none'",
    "form-action 'none'",
    "frame-ancestors 'none'",
    "require-trusted-types-for 'script'",  # the browser refuses to parse a string as HTML
)
HEADERS = {
    "content-security-policy": "; ".join(POLICY),
    "x-content-type-options": "nosniff",
    "cache-control": "no-cache",
}


async def serve(http: Request) -> Response:
    file = FILES[http.scope["path"]]
    return Response(file.read_bytes(), headers=HEADERS, media_type=TYPES[file.suffix])
