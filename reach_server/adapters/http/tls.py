"""A provider's own certificate authority, and the client certificate to show it."""

import ssl
import tempfile
from functools import cached_property
from typing import Self

from pydantic import ValidationInfo, model_validator

from reach_server.model.settings import Settings, scope_of
from reach_server.secrets.reference import SecretSetting


class Tls(Settings):
    ca: SecretSetting | None = None
    cert: SecretSetting | None = None
    key: SecretSetting | None = None

    @model_validator(mode="after")
    def _check(self, info: ValidationInfo) -> Self:
        if self.key and not self.cert:
            raise ValueError("a `key` needs its `cert`")
        if scope_of(info).read_secrets:
            try:
                _ = self.context
            except (ssl.SSLError, TypeError):
                raise ValueError("expected PEM: certificates, and the cert's own key, unencrypted") from None
        return self

    @cached_property
    def context(self) -> ssl.SSLContext:
        context = ssl.create_default_context(cadata=self.ca.reveal() if self.ca else None)
        if self.cert:
            # `ssl` takes a client certificate only from a file. This one is private, and short-lived.
            with tempfile.NamedTemporaryFile("w", encoding="utf-8") as chain:
                chain.write("\n".join(part.reveal() for part in (self.cert, self.key) if part) + "\n")
                chain.flush()
                context.load_cert_chain(chain.name, password="")
        return context
