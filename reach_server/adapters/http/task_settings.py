"""How a node follows a task. Its placeholders are checked by the node, which knows the task id's names."""

from typing import Annotated

from pydantic import PlainValidator

from reach_server.adapters.http.address import Method, UrlPath, placeholders_in
from reach_server.expressions.selector import Selector, SelectorSetting
from reach_server.expressions.template import Template
from reach_server.model.settings import Settings


class FollowUp(Settings):
    """A request about a task."""

    method: Method = "GET"
    path: UrlPath
    body: Annotated[Template, PlainValidator(Template)] | None = None

    @property
    def placeholders(self) -> set[str]:
        return placeholders_in(self.path) | (self.body.names if self.body else set())


class Reading(Settings):
    """How to read what the provider says of a task. As a callback's, without `done`, it is the result."""

    id: SelectorSetting | None = None
    done: SelectorSetting | None = None
    failed: SelectorSetting | None = None
    progress: SelectorSetting = Selector("progress")
    percent: SelectorSetting | None = None
    message: SelectorSetting | None = None


class Poll(FollowUp, Reading):
    id: SelectorSetting
    done: SelectorSetting


class Cancel(FollowUp):
    method: Method = "DELETE"
