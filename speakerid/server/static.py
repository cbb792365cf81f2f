"""The page and its static files. They contain no data from the database."""

from functools import cache
from importlib.resources import files
from pathlib import PurePath

from jinja2 import Environment, PackageLoader
from starlette.exceptions import HTTPException
from starlette.requests import HTTPConnection, Request
from starlette.responses import HTMLResponse, Response

from speakerid.server.options import TIMELINE_FORMATS
from speakerid.speakers.sufficiency import MIN_ENROLLMENT_SECONDS, RECOMMENDED_ENROLLMENT_SECONDS

STATIC_PREFIX = "/static/"
_MEDIA_TYPES = {".js": "text/javascript", ".css": "text/css"}
_PAGE_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self' blob:; style-src 'self'; connect-src 'self'; "
        "img-src data:; media-src blob:; base-uri 'none'; form-action 'none'; "
        "frame-ancestors 'none'"
    ),
    "Cache-Control": "no-store",
    "Referrer-Policy": "same-origin",
}
_TEMPLATES = Environment(loader=PackageLoader("speakerid.server", "page"), autoescape=True)


def render_page(connection: HTTPConnection, status: int = 200) -> Response:
    """Render the page with the limits and the root path of the connection's application."""
    html = _TEMPLATES.get_template("index.html").render(
        root_path=connection.scope["root_path"],
        min_seconds=MIN_ENROLLMENT_SECONDS,
        recommended_seconds=RECOMMENDED_ENROLLMENT_SECONDS,
        max_megabytes=f"{connection.app.state.limits.max_megabytes:g}",
        timeline_formats=TIMELINE_FORMATS,
    )
    return HTMLResponse(html, status, _PAGE_HEADERS)


async def get_static_file(request: Request) -> Response:
    """Return the script or style sheet that the path parameter `name` selects."""
    name = request.path_params["name"]
    content = _read_static_files().get(name)
    if content is None:
        raise HTTPException(404)
    media_type = _MEDIA_TYPES[PurePath(name).suffix]
    return Response(content, headers={"Cache-Control": "no-cache"}, media_type=media_type)


@cache
def _read_static_files() -> dict[str, bytes]:
    directory = files("speakerid.server") / "page"
    return {
        file.name: file.read_bytes()
        for file in directory.iterdir()
        if PurePath(file.name).suffix in _MEDIA_TYPES
    }
