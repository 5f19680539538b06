"""The TensorBoard plugin, which the `tensorboard_plugins` entry point names."""

from importlib import resources
from typing import Any

from tensorboard import plugin_util
from tensorboard.backend.http_util import Respond
from tensorboard.plugins.base_plugin import FrontendMetadata, TBContext, TBPlugin
from werkzeug.wrappers import Request

from lightning_nanguard.core import tags
from lightning_nanguard.dashboard.store import Store
from lightning_nanguard.dashboard.view import view

_STATIC = resources.files("lightning_nanguard.dashboard") / "static"
_MOST_BUCKETS = 1000


class NanGuardPlugin(TBPlugin):  # type: ignore[misc]
    plugin_name = tags.PLUGIN

    def __init__(self, context: TBContext) -> None:
        self._store = Store(context.data_provider)

    def is_active(self) -> bool:
        """TensorBoard activates the tab by itself when it finds our records."""
        return False

    def frontend_metadata(self) -> FrontendMetadata:
        return FrontendMetadata(es_module_path="/static/index.js", tab_name="NanGuard")

    def get_plugin_apps(self) -> dict[str, Any]:
        static = {f"/static/{file.name}": self._serve_static for file in _STATIC.iterdir()}
        routes = {"/runs": self._serve_runs, "/view": self._serve_view, **static}
        return {route: Request.application(serve) for route, serve in routes.items()}

    def _serve_static(self, request: Request) -> Any:
        name = request.path.rpartition("/")[2]
        return Respond(
            request, (_STATIC / name).read_bytes(), "text/css" if name.endswith(".css") else "text/javascript"
        )

    def _serve_runs(self, request: Request) -> Any:
        runs = self._store.runs(plugin_util.context(request.environ), plugin_util.experiment_id(request.environ))
        return Respond(request, runs, "application/json")

    def _serve_view(self, request: Request) -> Any:
        context, experiment = plugin_util.context(request.environ), plugin_util.experiment_id(request.environ)
        query, name = request.args, request.args.get("run", "")
        run = next((run for run in self._store.runs(context, experiment) if run["name"] == name), None)
        if run is None or (loaded := self._store.load(context, experiment, name)) is None:
            return Respond(request, "There is no such run.", "text/plain", code=404)
        width = min(max(query.get("width", _MOST_BUCKETS, int), 1), _MOST_BUCKETS)
        start, stop = query.get("start", type=int), query.get("stop", type=int)
        body = view(loaded.history, start, stop, width, query.get("channel", ""), query.get("at", type=int))
        return Respond(request, run | body | {"notice": loaded.notice}, "application/json")
