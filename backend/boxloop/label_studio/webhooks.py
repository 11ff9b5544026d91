"""The webhook through which Label Studio reports a project's events."""

from dataclasses import dataclass

from boxloop.label_studio.client import Json, LabelStudioClient, LabelStudioError

SECRET_HEADER = "X-Secret"
REFUSAL_STATUSES = (400, 403)


class WebhookRefusedError(LabelStudioError):
    """Label Studio does not accept the webhook. The same request would be refused again."""


@dataclass(frozen=True)
class ProjectWebhook:
    """The webhook of one project that this installation manages."""

    client: LabelStudioClient
    project_id: int
    backend_url: str
    secret: str

    @property
    def url(self) -> str:
        return f"{self.backend_url.rstrip('/')}/webhook"

    def list_managed(self) -> list[Json]:
        """Return the project's webhooks that have this URL or this secret."""
        webhooks = self.client.call("GET", "/api/webhooks/", params={"project": self.project_id})
        return [
            webhook
            for webhook in webhooks
            if webhook["url"] == self.url or (webhook["headers"] or {}).get(SECRET_HEADER) == self.secret
        ]

    def is_valid(self) -> bool:
        return any(not self._find_differences(webhook) for webhook in self.list_managed())

    def reconcile(self, known_refusal: str | None = None) -> str | None:
        """Leave exactly one valid webhook, and return a description of the change, if any.

        Raises `WebhookRefusedError` if Label Studio refuses it. `known_refusal` is the message of a previous one:
        if it is about this URL, the request is not repeated.
        """
        webhooks = sorted(self.list_managed(), key=lambda webhook: webhook["url"] != self.url)
        for duplicate in webhooks[1:]:
            self._delete(duplicate)
        existing = webhooks[0] if webhooks else {}
        differences = self._find_differences(existing)
        if not differences:
            return None
        refusal_prefix = f"Label Studio refuses the webhook {self.url} "
        if "url" in differences and known_refusal and known_refusal.startswith(refusal_prefix):
            raise WebhookRefusedError(known_refusal)
        try:
            if existing:
                self.client.call("PATCH", f"/api/webhooks/{existing['id']}/", json=differences)
                return "Updated the webhook."
            self.client.call("POST", "/api/webhooks/", json=differences | {"project": self.project_id})
            return "Added a webhook for events."
        except LabelStudioError as error:
            if error.status not in REFUSAL_STATUSES:
                raise
            if existing and "url" in differences:
                self._delete(existing)  # it would keep sending events and the secret to the previous address
            raise WebhookRefusedError(f"{refusal_prefix}({_describe_cause(error)}).") from error

    def remove(self) -> int:
        """Delete the managed webhooks, and return their count."""
        webhooks = self.list_managed()
        for webhook in webhooks:
            self._delete(webhook)
        return len(webhooks)

    def restore(self, snapshot: list[Json]) -> None:
        """Return the managed webhooks to `snapshot`, a previous result of `list_managed`."""
        current = {webhook["id"]: webhook for webhook in self.list_managed()}
        for previous in snapshot:
            fields = {name: previous[name] for name in (*self._get_expected_fields(), "actions")}
            webhook = current.pop(previous["id"], None)
            if webhook is None:
                self.client.call("POST", "/api/webhooks/", json=fields | {"project": self.project_id})
            elif any(webhook[name] != value for name, value in fields.items()):
                self.client.call("PATCH", f"/api/webhooks/{webhook['id']}/", json=fields)
        for webhook in current.values():
            self._delete(webhook)

    def _get_expected_fields(self) -> Json:
        return {
            "url": self.url,
            "headers": {SECRET_HEADER: self.secret},
            "send_payload": True,  # without it, events do not name their project
            "send_for_all_actions": True,
            "is_active": True,
        }

    def _find_differences(self, webhook: Json) -> Json:
        return {name: value for name, value in self._get_expected_fields().items() if webhook.get(name) != value}

    def _delete(self, webhook: Json) -> None:
        self.client.call("DELETE", f"/api/webhooks/{webhook['id']}/")


def _describe_cause(error: LabelStudioError) -> str:
    if error.is_private_address_refusal:
        return "it is a private address; start Label Studio with SSRF_PROTECTION_ENABLED=false"
    if "valid URL" in str(error):
        return "its host must be localhost, an IP address, or a name with a dot and no underscore"
    return str(error).removesuffix(".")
