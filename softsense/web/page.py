"""The routes that serve the static files of the operator page."""

from pathlib import Path

from fastapi import APIRouter, Depends, HTTPException, Response

from softsense.assets import ASSETS_DIRECTORY, PLOTLY_PATH
from softsense.web.access_control import AccessControl

STATIC_DIRECTORY = Path(__file__).parent / "static"
# Explicit, because on Windows `mimetypes` reads the registry, which often maps .js to text/plain.
_MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript"}
_SECURITY_HEADERS = {
    # Plotly needs inline styles. frame-ancestors prevents clickjacking.
    "Content-Security-Policy": "default-src 'self'; style-src 'self' 'unsafe-inline'; img-src 'self' data:; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}


def create_page_router(access_control: AccessControl) -> APIRouter:
    router = APIRouter(dependencies=[Depends(access_control.require_permission("view"))])
    paths_by_name = {
        path.name: path
        for path in [PLOTLY_PATH, *ASSETS_DIRECTORY.iterdir(), *STATIC_DIRECTORY.iterdir()]
        if path.suffix in _MEDIA_TYPES
    }

    @router.get("/")
    def get_index_page() -> Response:
        return get_static_file("index.html")

    @router.get("/static/{name}")
    def get_static_file(name: str) -> Response:
        if (path := paths_by_name.get(name)) is None:
            raise HTTPException(404)
        cache_control = "private, max-age=86400" if path == PLOTLY_PATH else "no-cache"
        headers = _SECURITY_HEADERS | {"Cache-Control": cache_control}
        return Response(path.read_bytes(), 200, headers, _MEDIA_TYPES[path.suffix])

    return router
