"""The adapters, by the name that a provider's `protocol` gives."""

from reach_server.adapters.http.adapter import HttpAdapter
from reach_server.adapters.human import HumanAdapter
from reach_server.adapters.interface import Adapter

PROTOCOLS: dict[str, type[Adapter]] = {"http": HttpAdapter, "human": HumanAdapter}
