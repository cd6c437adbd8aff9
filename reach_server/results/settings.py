"""How a capability's output is to be trimmed."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from reach_server.expressions.fields import OutputField
from reach_server.expressions.lookup import Lookup
from reach_server.model.settings import LowerCase, Settings, Text


class Trim(Settings):
    strategy: Annotated[Literal["first", "sample", "aggregate", "summary"], LowerCase] = "first"
    core: tuple[OutputField, ...] = ()
    omit: tuple[OutputField, ...] = ()
    group_by: tuple[Text, ...] = ()
    sum: tuple[Text, ...] = ()
    summary: Lookup | None = None

    @model_validator(mode="after")
    def _check_strategy(self) -> Self:
        for key, strategy in (("group_by", "aggregate"), ("summary", "summary")):
            if bool(getattr(self, key)) != (self.strategy == strategy):
                raise ValueError(f"`{key}` and `strategy: {strategy}` go together")
        if self.sum and not self.group_by:
            raise ValueError("`sum` is for `strategy: aggregate`")
        return self


ResultTokens = Annotated[int, Field(gt=0, lt=2**31)]
