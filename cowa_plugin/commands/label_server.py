"""The HTTP server of `cowa label`. It listens on loopback, and every route starts with a random token."""

import secrets
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from flask import Blueprint, Flask, Response, abort, request, send_file
from werkzeug.serving import WSGIRequestHandler, make_server

from cowa_plugin.commands.label_session import LabelingSession
from cowa_plugin.commands.queries import encode_image, render_labeling_page
from cowa_plugin.errors import CowaError
from cowa_plugin.records.predictions import PREDICTIONS_FILENAME
from cowa_plugin.report.page import render_adaptation_page

HOST = "127.0.0.1"
IMAGE_SIZES = {"images": 4096, "thumbnails": 192}
_RESPONSE_HEADERS = {
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "X-Frame-Options": "DENY",
}


def _create_routes(session: LabelingSession) -> Blueprint:
    routes = Blueprint("label", __name__)

    def get_image_path(image_id: str) -> str:
        return session.get_image_path(image_id) or abort(404)

    @routes.get("/")
    def get_page() -> str:
        return render_labeling_page(session.query_set, session.get_state())

    @routes.get("/state")
    def get_state() -> dict[str, object]:
        return session.get_state()

    @routes.put("/labels/<image_id>")
    def set_label(image_id: str) -> dict[str, object]:
        body = request.get_json()
        if not isinstance(body, dict) or "label" not in body:
            raise CowaError("the request body must be a JSON object with the key 'label'")
        session.set_label(get_image_path(image_id), body["label"])
        return session.get_state()

    @routes.post("/adapt")
    def request_adaptation() -> dict[str, object]:
        session.request_adaptation()
        return session.get_state()

    @routes.get("/<any(images, thumbnails):category>/<image_id>")
    def get_image(category: str, image_id: str) -> Response:
        content = encode_image(get_image_path(image_id), session.query_set, IMAGE_SIZES[category])
        headers = {"Cache-Control": "private, max-age=600"}  # The page preloads the next image.
        return Response(content or abort(404), mimetype="image/jpeg", headers=headers)

    @routes.get(f"/{PREDICTIONS_FILENAME}")
    def get_predictions() -> Response:
        return send_file(
            (session.latest_round.directory / PREDICTIONS_FILENAME).resolve(), as_attachment=True
        )

    @routes.get("/report")
    def get_report() -> str:
        latest = session.latest_round
        return render_adaptation_page(latest.adaptation, latest.directory, is_served=True)

    return routes


def create_app(session: LabelingSession, token: str) -> Flask:
    app = Flask(__name__, static_folder=None)
    app.config.update(TRUSTED_HOSTS=[HOST, "localhost"], MAX_CONTENT_LENGTH=1024)  # Against DNS rebinding.
    app.register_blueprint(_create_routes(session), url_prefix=f"/{token}")

    @app.before_request
    def reject_other_origins() -> None:
        if request.origin not in (None, request.host_url.removesuffix("/")):
            abort(403)

    @app.after_request
    def add_headers(response: Response) -> Response:
        response.headers.update(_RESPONSE_HEADERS)
        response.headers.setdefault("Cache-Control", "no-store")
        return response

    @app.errorhandler(CowaError)
    @app.errorhandler(OSError)
    def report_error(error: CowaError | OSError) -> tuple[dict[str, str], int]:
        return {"error": str(error)}, 400 if isinstance(error, CowaError) else 500

    return app


class _SilentRequestHandler(WSGIRequestHandler):
    def log_request(self, code: int | str = "-", size: int | str = "-") -> None:
        """Log nothing, because each page polls the server."""


@contextmanager
def serve_page(session: LabelingSession, port: int) -> Iterator[str]:
    """Serve the page from a background thread, and yield its URL. A `port` of 0 selects a free one."""
    token = secrets.token_hex(16)
    app = create_app(session, token)
    with socket.create_server((HOST, port)) as listener:  # Werkzeug exits the process if it cannot bind.
        server = make_server(
            HOST, port, app, True, request_handler=_SilentRequestHandler, fd=listener.fileno()
        )
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://{HOST}:{listener.getsockname()[1]}/{token}/"
        finally:
            server.shutdown()
