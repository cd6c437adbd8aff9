"""Values within the size limits that would cost minutes or gigabytes if they were handled naively."""

import pytest

from tests.support.provider import reply


def filters(union):
    operands = {"type": "array", "items": {"$ref": "#/$defs/filter"}}
    branches = [
        {"type": "object", "required": ["op"], "properties": {"op": {"const": op}, "args": operands}}
        for op in ("and", "or")
    ]
    leaf = {"type": "string", "maxLength": 3}
    return {"$ref": "#/$defs/filter", "$defs": {"filter": {union: [*branches, leaf]}}}


def nested(leaf, depth=30):
    return {"op": "or", "args": [nested(leaf, depth - 1)]} if depth else leaf


LEAF = ".".join(["args[0]"] * 30)


@pytest.mark.parametrize("union", ["oneOf", "anyOf"])
def test_one_wrong_leaf_in_recursive_arguments_is_named(serve, api, union):
    gateway = serve(input_schema=filters(union))
    error = gateway.refusal("do", nested(True))
    assert (error.problems[0], api.seen) == ((LEAF, "expected object or string, but got boolean"), [])
    gateway.invoke("do", nested("x"))
    assert api.last.json == nested("x")


@pytest.mark.parametrize("union", ["oneOf", "anyOf"])
def test_one_wrong_leaf_in_a_recursive_output_keeps_its_tier(serve, api, union):
    gateway = serve(output_schema=filters(union))
    api.answer(reply(nested(True)), reply(nested("too long")))
    assert gateway.refusal("do").reason == "CONTRACT_VIOLATION"
    assert [notice.path for notice in gateway.invoke("do").notices] == [LEAF]


def test_what_cannot_be_explained_cheaply_still_does_not_fit(serve, api):
    schema = {"anyOf": [{"type": "object", "patternProperties": {"": {"$ref": "#"}}}] * 2}
    text = '{"a":' * 40 + "1" + "}" * 40
    gateway = serve(input_schema=schema, output_schema=schema, strict=True)
    assert (gateway.refusal("do", text).reason, api.seen) == ("INVALID_ARGUMENTS", [])
    api.answer(reply(text.encode()))
    assert gateway.refusal("do").reason == "CONTRACT_VIOLATION"


@pytest.mark.parametrize("broken", [{"id": "x"}, {}])
def test_drift_in_every_row_of_a_large_reply_does_not_hide_a_broken_row(serve, api, broken):
    row = {"properties": {"id": {"type": "integer"}}, "required": ["id"], "additionalProperties": False}
    gateway = serve(output_schema={"anyOf": [{"type": "array", "items": row}, {"type": "null"}]})
    rows = [{"id": index, "extra": 1} for index in range(20_000)]
    api.answer(reply(rows), reply([*rows, broken]))
    result = gateway.invoke("do")
    assert (result.output, [notice.path for notice in result.notices]) == (rows, ["[0].extra"])
    assert "[20000].id" in str(gateway.refusal("do"))
