import json
from decimal import Decimal

import pytest

from reach_client import AsyncSession
from reach_client._toolbox import Toolbox
from tests.support.gateway import KEY
from tests.support.loop import entered, run
from tests.support.provider import reply

pytestmark = pytest.mark.filterwarnings("error::reach_client.ReplayWarning")


class Model:
    """Uses a toolbox as a model does, and reads what comes back."""

    def __init__(self, session, **options):
        self.session, self.toolbox = session, Toolbox(session, **options)

    def tools(self):
        return {tool.name: tool for tool in run(self.toolbox.tools())}

    def call(self, name, arguments=None, on_event=None):
        result = run(self.toolbox.call(name, arguments, on_event))
        fields = json.loads(result.text, parse_float=Decimal)
        assert result.is_error == ("error" in fields)
        return fields


@pytest.fixture
def model_of(stack):
    def model_of(gateway, user_id="u-1", **options):
        session = AsyncSession(gateway.address, key=KEY, user_id=user_id)
        return Model(stack.enter_context(entered(session)), **options)

    return model_of


def test_numbers_stay_exact_in_both_directions(serve, api, model_of):
    api.answer(reply(b'{"total": 0.1234567890123456789012, "id": 9007199254740993}'))
    model = model_of(serve(effect="write"))

    said = model.call("do", '{"amount": 19.9900000000000000001, "idempotency_key": "k"}')

    assert said == {"output": {"total": Decimal("0.1234567890123456789012"), "id": 9007199254740993}}
    assert api.last.json == {"amount": Decimal("19.9900000000000000001")}
    assert "idempotency_key" in model.tools()["do"].input_schema["properties"]
