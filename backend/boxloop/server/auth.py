"""Authentication. A route requires the password unless `ROUTE_POLICIES` gives it another policy."""

import secrets
from dataclasses import dataclass
from enum import Enum, auto
from urllib.parse import urlencode

from flask import Request
from werkzeug.datastructures import WWWAuthenticate
from werkzeug.exceptions import Unauthorized

from boxloop.label_studio.webhooks import SECRET_HEADER


class Policy(Enum):
    """The credentials that a route accepts."""

    PASSWORD = auto()
    PASSWORD_OR_WEBHOOK_SECRET = auto()
    """Label Studio sends events with the webhook's headers, and Start Training with the backend's login."""
    PASSWORD_OR_REGISTRATION = auto()
    """Anonymous callers pass if `Authenticator.allows_registration` is set, so the view must call `has_valid_login`."""
    PUBLIC = auto()
    """No credential is required. The response must contain no project data."""


ROUTE_POLICIES = {
    "/health": Policy.PUBLIC,
    "/": Policy.PUBLIC,
    "/charts.js": Policy.PUBLIC,
    "/static/<path:filename>": Policy.PUBLIC,
    "/setup": Policy.PASSWORD_OR_REGISTRATION,
    "/webhook": Policy.PASSWORD_OR_WEBHOOK_SECRET,
}
DASHBOARD_API_PREFIX = "/api/"


@dataclass(frozen=True)
class Authenticator:
    user: str
    password: str
    webhook_secret: str
    allows_registration: bool = False
    """Whether Label Studio's settings page may add the backend without a login: on loopback, with no password set."""

    def check_request(self, request: Request) -> None:
        """Raise `Unauthorized` unless `request` meets its route's policy. The Host header has no effect."""
        if self._meets_policy(request):
            return
        if request.path.startswith(DASHBOARD_API_PREFIX):
            remedy = "`boxloop dashboard` prints a link that signs you in."
        else:
            remedy = (
                "Run boxloop connect with the server's MODEL_DIR, BASIC_AUTH_USER and BASIC_AUTH_PASS, "
                "or enter them under Basic Authentication."
            )
        challenge = WWWAuthenticate("basic", {"realm": "boxloop"})
        raise Unauthorized(f"The user name or password is wrong. {remedy}", www_authenticate=challenge)

    def has_valid_login(self, request: Request) -> bool:
        login = request.authorization
        if login is None:
            return False
        # Both are always compared, so that the response time does not reveal which one differs.
        is_user_valid = compare_secrets(login.username, self.user)
        is_password_valid = compare_secrets(login.password, self.password)
        return is_user_valid and is_password_valid

    def _meets_policy(self, request: Request) -> bool:
        route = request.url_rule.rule if request.url_rule else ""
        given_secret = request.headers.get(SECRET_HEADER)
        match ROUTE_POLICIES.get(route, Policy.PASSWORD):
            case Policy.PUBLIC:
                return True
            case Policy.PASSWORD_OR_REGISTRATION if self.allows_registration:
                return True
            case Policy.PASSWORD_OR_WEBHOOK_SECRET if compare_secrets(given_secret, self.webhook_secret):
                return True
        return self.has_valid_login(request)


def create_dashboard_link(server_url: str, user: str, password: str) -> str:
    """Return a URL that signs in. The login is in the fragment, which a browser never sends to a server."""
    fragment = urlencode({"user": user, "password": password})
    return f"{server_url}/#{fragment}"


def compare_secrets(given: str | None, expected: str) -> bool:
    """Return whether the strings are equal, in constant time."""
    return secrets.compare_digest((given or "").encode(), expected.encode())
