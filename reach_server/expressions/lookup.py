"""A call that the gateway makes for another one: a check, a verification or a fallback."""

from collections.abc import Collection
from typing import Annotated

from reach_server.expressions.template import ABSENT, TemplateSetting
from reach_server.model.settings import Settings, Text, name_of
from reach_server.model.values import Fields, Json, loose_name


class Lookup(Settings):
    capability: Annotated[Text, name_of("capability")]
    arguments: dict[Text, TemplateSetting] | None = None

    def arguments_from(self, values: dict[str, Json], declared: Collection[str]) -> dict[str, Json]:
        """Without templates, the arguments that the other capability declares, or all if it declares none."""
        if self.arguments is None:
            return {name: value for name, value in values.items() if name in declared or not declared}
        filled = {name: template.fill(values) for name, template in self.arguments.items()}
        return {name: value for name, value in filled.items() if value is not ABSENT}

    def mask_from(self, mask: Fields) -> Fields:
        """A masked argument stays masked under its new name."""
        masked = {loose_name(field[1]) if field[1:] else "*" for field in mask if field[0] == "args"}
        return mask | {
            ("args", name)
            for name, template in (self.arguments or {}).items()
            if any("*" in masked or loose_name(source) in masked for source in template.names)
        }
