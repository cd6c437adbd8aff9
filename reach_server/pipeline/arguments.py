"""From what the model sent to what the provider may be sent."""

from reach_server.contracts.input import parse_arguments
from reach_server.model.call import Call, Caller
from reach_server.model.errors import ReachError, Reason
from reach_server.model.values import Json, dump_json, parse_json
from reach_server.pipeline.snapshot import Capability


def prepare_arguments(call: Call, caller: Caller, capability: Capability, text: str) -> dict[str, Json]:
    call.received = parse_arguments(text)
    arguments = capability.input.accept(call.received, call.repairs)
    for name, expression in capability.bind.items():
        value = expression.evaluate(caller)
        if value is None or value == [] or (isinstance(value, str) and not value.strip()):
            message = f"{capability.name} needs `{expression.source}`, and this session has no value for it."
            raise ReachError(Reason.PERMISSION_DENIED, message)
        arguments[name] = value if isinstance(value, str) else parse_json(dump_json(value).decode())
    return arguments
