"""The dashboard's files. They hold no data: the page asks the admin API for it."""

from pathlib import Path

from aiohttp import web
from aiohttp.typedefs import Handler

_FOLDER = Path(__file__).parent / "static"
_FILES = {
    "": ("index.html", "text/html"),
    "/style.css": ("style.css", "text/css"),
    "/icon.svg": ("icon.svg", "image/svg+xml"),
    **{f"/{path.name}": (path.name, "text/javascript") for path in _FOLDER.glob("*.js")},
}
_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; "
    "img-src 'self'; connect-src 'self'; base-uri 'none'; "
    "form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-cache",
}


def add_page(app: web.Application) -> None:
    def serve(name: str, kind: str) -> Handler:
        body = (_FOLDER / name).read_bytes()

        async def handler(request: web.Request) -> web.Response:
            return web.Response(body=body, content_type=kind, charset="utf-8", headers=_HEADERS)

        return handler

    async def without_slash(request: web.Request) -> web.Response:
        raise web.HTTPFound("../dashboard")

    for path, file in _FILES.items():
        app.router.add_get(f"/dashboard{path}", serve(*file))
    app.router.add_get("/dashboard/", without_slash)
    app.router.add_get("/favicon.ico", serve(*_FILES["/icon.svg"]))
