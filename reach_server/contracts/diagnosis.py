"""What is wrong with a value that does not fit its schema, at a bounded cost.

The validator says quickly whether a value fits. But it finds every error before it reports one, and in a
recursive schema it does so again for each way to reach a value. So it is asked only when that is cheap.
"""

from functools import cached_property
from typing import NamedTuple

from reach_server.contracts.keywords import recursive_references
from reach_server.contracts.problems import Finding, findings
from reach_server.contracts.schema import Validator
from reach_server.contracts.shape import Shape
from reach_server.contracts.survey import Survey
from reach_server.model.values import Json, dump_json, levels

_MAX_VISITS = 10_000
_BYTES_PER_VISIT = 1000  # an error holds a copy of its value


class Diagnosis(NamedTuple):
    findings: list[Finding]
    complete: bool


class Diagnoser:
    def __init__(self, schema: Json, validator: Validator, shape: Shape) -> None:
        self._schema = schema
        self._validator = validator
        self._shape = shape
        self._survey = Survey(shape)

    def diagnose(self, value: Json) -> Diagnosis:
        if self._is_cheap_to_list(value):
            return Diagnosis(list(findings(self._validator.iter_errors(value), self._shape, value)), True)
        return Diagnosis(self._survey.of(value), False)

    def _is_cheap_to_list(self, value: Json) -> bool:
        size = len(dump_json(value)) // _BYTES_PER_VISIT
        for depth, level in enumerate(levels(value)):
            size += sum(map(len, level))
            if size * self._ways_down**depth > _MAX_VISITS:
                return False
        return True

    @cached_property
    def _ways_down(self) -> int:
        return max(1, recursive_references(self._schema))
