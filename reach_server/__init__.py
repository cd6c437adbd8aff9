"""The Reach gateway.

Its public surface is the `reach` command, the configuration, the proto, and the two names below.
"""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from reach_server.embedded import EmbeddedGateway, embed

__all__ = ["EmbeddedGateway", "embed"]


def __getattr__(name: str) -> Any:
    """On demand, because every command imports this package and few need a gateway."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from reach_server import embedded

    return getattr(embedded, name)
