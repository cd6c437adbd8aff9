"""AdminService."""

from reach_client.v1 import admin_pb2 as pb
from reach_server.api.grpc.messages import timestamp
from reach_server.api.grpc.status import Context, errors_as_status
from reach_server.ledger.claim import State
from reach_server.model.values import dump_json
from reach_server.operations.admin import Admin, ClaimView


class AdminService:
    def __init__(self, admin: Admin) -> None:
        self._admin = admin

    async def ListClaims(self, request: pb.ListClaimsRequest, context: Context) -> pb.ListClaimsResponse:
        async with errors_as_status(context) as key:
            views, more = await self._admin.list_claims(key, request.page_token)
            return pb.ListClaimsResponse(claims=map(_message, views), next_page_token=more)

    async def GetClaim(self, request: pb.GetClaimRequest, context: Context) -> pb.GetClaimResponse:
        async with errors_as_status(context) as key:
            return pb.GetClaimResponse(claim=_message(await self._admin.show_claim(key, request.call_id)))

    async def SettleClaim(self, request: pb.SettleClaimRequest, context: Context) -> pb.SettleClaimResponse:
        async with errors_as_status(context) as key:
            happened = request.happened if request.HasField("happened") else None
            view = await self._admin.settle_claim(
                key, request.call_id, happened, request.output_json, request.note
            )
            return pb.SettleClaimResponse(claim=_message(view))


def _message(view: ClaimView) -> pb.Claim:
    claim, state, output = view
    lapsed = state is State.UNKNOWN and claim.state is State.RUNNING
    message = pb.Claim(
        call_id=claim.call_id,
        trace_id=claim.trace_id,
        state=pb.Claim.State.Value(f"STATE_{state.name}"),
        agent_id=claim.caller.agent_id,
        user_id=claim.caller.user_id,
        capability=claim.capability,
        arguments_json=dump_json(claim.arguments).decode(),
        provider=claim.provider,
        write_id=claim.write_id,
        fallback=claim.fallback,
        owner=claim.owner,
        output_json=dump_json(output).decode() if claim.outcome else "",
        settled_by=claim.settled_by,
        note="Its gateway stopped before it had an outcome." if lapsed else claim.note,
    )
    message.create_time.FromDatetime(timestamp(claim.time))
    if claim.settle_time:
        message.settle_time.FromDatetime(timestamp(claim.settle_time))
    return message
