"""Maps a request's method and URL to a dialect and an endpoint."""

import re
from typing import NamedTuple
from urllib.parse import parse_qsl, unquote

from segue.testing.dialects import DIALECTS

ENDPOINTS = {"/chat/completions": "chat", "/responses": "responses", "/models": "models"}
GEMINI_PATH_PATTERN = r"/v1(beta)?/models/(?P<model>[^/:]+):(?P<stream>streamG|g)enerateContent"
DEPLOYMENT_PATH_PATTERN = r"/openai/deployments/(?P<model>[^/]+)(?P<rest>/.+)"
DIALECT_ENDPOINTS = {
    ("anthropic", "/v1/models"): "models",
    ("google", "/v1/models"): "models",
    ("google", "/v1beta/models"): "models",
    ("deepseek", "/anthropic/v1/messages"): "anthropic",
    ("ollama", "/api/generate"): "load",
    ("ollama", "/api/ps"): "loaded",
}


class EndpointRoute(NamedTuple):
    dialect: str
    endpoint: str | None  # A protocol, "models", "load" or "loaded"; `None` if unmatched.
    query: dict[str, str]
    model: str = ""  # Set if the URL contains the model name.
    is_streaming: bool = False  # Set if the URL selects streaming.


def find_route(method: str, url: str) -> EndpointRoute:
    path, _, query = url.partition("?")
    dialect, slash, endpoint_path = unquote(path)[1:].partition("/")
    route = EndpointRoute(dialect, None, dict(parse_qsl(query)))
    if dialect not in DIALECTS:
        return route
    matched_route = _match_endpoint(route, slash + endpoint_path)
    supported_endpoints = (
        ("load", *DIALECTS[dialect].protocols) if method == "POST" else ("models", "loaded")
    )
    return matched_route if matched_route.endpoint in supported_endpoints else route


def _match_endpoint(route: EndpointRoute, path: str) -> EndpointRoute:
    if (route.dialect, path) in DIALECT_ENDPOINTS:
        return route._replace(endpoint=DIALECT_ENDPOINTS[route.dialect, path])
    if path == "/v1/messages":
        return route._replace(endpoint="anthropic")
    if match := re.fullmatch(GEMINI_PATH_PATTERN, path):
        return route._replace(
            endpoint="gemini", model=match["model"], is_streaming=match["stream"] != "g"
        )
    base_paths = [DIALECTS[route.dialect].base_path]
    if route.dialect in ("anthropic", "google"):
        base_paths = []
    elif route.dialect == "deepseek":
        base_paths.append("/v1")
    elif route.dialect == "azure":
        has_api_version = "api-version" in route.query
        if has_api_version and (match := re.fullmatch(DEPLOYMENT_PATH_PATTERN, path)):
            return route._replace(endpoint=ENDPOINTS.get(match["rest"]), model=match["model"])
        base_paths = ["/openai/v1", "/openai"] if has_api_version else ["/openai/v1"]
    endpoints_by_path = {
        base + suffix: endpoint for base in base_paths for suffix, endpoint in ENDPOINTS.items()
    }
    return route._replace(endpoint=endpoints_by_path.get(path))
