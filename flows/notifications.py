"""Sending messages to people, through Apprise URLs in the environment or a Prefect notification block."""

import logging
import os
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

lazy import apprise
lazy from prefect.blocks.core import Block
lazy from prefect.events import emit_event

from smokecal.configs.settings import ENVIRONMENT_PREFIX, Settings
from smokecal.flows.server import connect_to_server, get_api_url
from smokecal.ingest.common.files import compute_hash, write_atomically

DEFAULT_URL_VARIABLE = "SMOKECAL_NOTIFY_URL"
PREFECT_GROUP = "1"  # names the state file that Prefect's event and block share; each Apprise URL has a separate one

logger = logging.getLogger(__name__)


class NotificationError(OSError):
    """A message was not accepted. The text never contains a URL, since that includes the credentials."""


@dataclass(frozen=True)
class AppriseRecipient:
    """One Apprise URL in the environment variable `variable`."""

    variable: str
    url: str = field(repr=False)

    @property
    def id(self) -> str:
        return compute_hash(self.url)

    def send(self, subject: str, body: str) -> None:
        """Send plain text, or raise NotificationError."""
        logging.getLogger("apprise").propagate = False  # its messages quote the URL
        client = apprise.Apprise()
        if not (self.url and client.add(self.url)):
            raise NotificationError(f"{self.variable} is not set to a valid Apprise URL")
        if not client.notify(body, title=subject, body_format=apprise.NotifyFormat.TEXT):
            raise NotificationError(f"the {client[0].service_name} URL in {self.variable} did not accept it")


@dataclass(frozen=True)
class BlockRecipient:
    """The Prefect notification block `id`, such as "slack-webhook/smoke-desk"."""

    id: str

    def send(self, subject: str, body: str) -> None:
        """Send plain text, or raise NotificationError."""
        if not connect_to_server():
            raise NotificationError(f"the block {self.id} needs a Prefect server that answers")
        try:
            block: Any = Block.load(self.id)
            with getattr(block, "raise_on_failure", nullcontext)():  # by default, most blocks ignore a failure
                block.notify(body, subject=subject)
        except Exception as error:
            raise NotificationError(f"the Prefect block {self.id} raised {type(error).__name__}") from None


type Recipient = AppriseRecipient | BlockRecipient


def list_recipients(channel: str | None) -> list[Recipient]:
    """Return the recipients of a `notify` setting; if it is None, those in DEFAULT_URL_VARIABLE."""
    if channel and not channel.startswith(ENVIRONMENT_PREFIX):
        return [BlockRecipient(channel)]
    variable = channel.removeprefix(ENVIRONMENT_PREFIX) if channel else DEFAULT_URL_VARIABLE
    # A variable that the configuration names is required, so an empty one becomes a recipient that fails.
    urls = os.environ.get(variable, "").split() or ([""] if channel else [])
    return [AppriseRecipient(variable, url) for url in urls]


def has_status_recipients(settings: Settings) -> bool:
    """Return whether `notify_status_change` can reach anyone: a Prefect server or an Apprise URL."""
    recipients = list_recipients(settings.operations.notify)
    return any(isinstance(recipient, AppriseRecipient) for recipient in recipients) or bool(get_api_url())


def notify_status_change(settings: Settings, output_directory: Path, problems: set[str], body: str) -> None:
    """Send `body` to each recipient whose last message listed different `problems`, and emit a Prefect event.

    A recipient that does not accept the message is retried by the next call.
    """
    summary = ", ".join(sorted(problems))
    event = "failed" if "run" in problems else "stale" if problems else "recovered"
    subject = f"smokecal {event}: {summary}" if summary else f"smokecal {event}"
    groups: dict[str, list[Recipient]] = {PREFECT_GROUP: []}
    for recipient in list_recipients(settings.operations.notify):
        key = PREFECT_GROUP if isinstance(recipient, BlockRecipient) else recipient.id
        groups.setdefault(key, []).append(recipient)
    for key, recipients in groups.items():
        state_path = output_directory / "state" / f"notified-{key}.txt"
        previous_summary = b""
        with suppress(OSError):
            previous_summary = state_path.read_bytes()
        if summary.encode() == previous_summary:
            continue
        if key == PREFECT_GROUP:
            if not connect_to_server():
                continue
            resource = {"prefect.resource.id": f"smokecal.output.{output_directory.name}"}
            emit_event(f"smokecal.{event}", resource, payload={"text": body})
        try:
            for recipient in recipients:
                recipient.send(subject, body)
        except NotificationError as error:
            logger.warning("Warning: a change of status was not sent: %s.", error)
            continue
        with suppress(OSError), write_atomically(state_path) as path:
            path.write_bytes(summary.encode())
