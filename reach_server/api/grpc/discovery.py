"""The messages of Discover."""

import base64

from reach_client.v1 import reach_pb2
from reach_server.model.errors import invalid_arguments
from reach_server.pipeline.discovery import FOREIGN_PAGE_TOKEN, Asked, Page


def asked(request: reach_pb2.DiscoverRequest) -> Asked:
    return Asked(
        request.query, name_in_page_token(request.page_token), request.page_size, request.known_version
    )


def discover_response(page: Page) -> reach_pb2.DiscoverResponse:
    response = reach_pb2.DiscoverResponse(catalogue_version=page.version)
    for capability, output_schema_json, groups, available in page.listings:
        response.capabilities.add(
            name=capability.name,
            version=capability.version,
            description=capability.description,
            input_schema_json=capability.input.schema_json,
            output_schema_json=output_schema_json,
            effect=f"EFFECT_{capability.effect.name}",
            mode=f"MODE_{capability.mode.name}",
            max_result_tokens=capability.max_result_tokens,
            withholds_key=capability.withholds_key,
            groups=groups,
            available=available,
        )
    if page.more:
        response.next_page_token = base64.urlsafe_b64encode(f"after:{capability.name}".encode()).decode()
    return response


def name_in_page_token(token: str) -> str:
    try:
        mark, _, name = base64.urlsafe_b64decode(token).decode().partition(":")
    except ValueError:
        mark = ""
    if token and mark != "after":
        raise invalid_arguments(FOREIGN_PAGE_TOKEN)
    return name
