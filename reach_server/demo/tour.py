"""An agent's calls through the demo's gateway, printed as they happen."""

import asyncio
import json
import warnings
from collections import Counter

import click

from reach_client import AsyncSession, ReachError, ReplayWarning
from reach_server.demo.providers import ORDER_THAT_LOSES_REPLIES
from reach_server.demo.stage import AGENT_KEY, Stage


async def tour(stage: Stage) -> None:
    async with AsyncSession(stage.address, key=AGENT_KEY, agent_id="support-bot", user_id="u-1") as session:
        _heading("Discovery: the agent sees only what its roles allow")
        for capability in await session.discover():
            click.echo(f"  {capability.name:16}{capability.effect:7}{capability.description}")

        _heading("A good call. The order's margin is hidden from this role")
        await _show(session, "order.retrieve", id="ORD-12345678")

        _heading("A repaired call: slips that have one safe reading")
        await _show(session, "order.retrieve", id=" ord-12345678", items="TRUE")

        _heading("Refused calls: nothing is sent, and every problem is listed")
        await _show(session, "order.retrieve", id="12345678", item=True)
        await _show(session, "payment.refund", order_id="ORD-12345678", cents=50000)

        _heading("A legacy XML provider, which answers in GBK and reports errors inside a 200")
        await _show(session, "stock.check", sku_id="A-1001")
        await _show(session, "stock.check", sku_id="Z-9")

        _heading("A model repeats a refund, and then one whose reply was lost. Each is paid once")
        warnings.simplefilter("ignore", ReplayWarning)
        for order_id, cents in [("ORD-12345678", 500)] * 2 + [(ORDER_THAT_LOSES_REPLIES, 700)] * 2:
            await _show(session, "payment.refund", order_id=order_id, cents=cents)
        click.echo(f"  The provider paid out: {stage.refunds}")

        _heading("Traffic moves off a provider whose heartbeat stops")
        await _count_traffic(session, "both beat")
        stage.orders_a_runs.clear()
        await asyncio.sleep(1.3)
        await _count_traffic(session, "orders-a missed three beats")
        stage.orders_a_runs.set()
        await asyncio.sleep(0.3)
        await _count_traffic(session, "orders-a beats again")


def _heading(text: str) -> None:
    click.secho(f"\n{text}", bold=True)


async def _show(session: AsyncSession, capability: str, **arguments: object) -> None:
    click.secho(f"  > {capability} {json.dumps(arguments)}", fg="cyan")
    try:
        result = await session.invoke(capability, arguments)
    except ReachError as error:
        click.secho(f"    {error.reason}, advice: {error.advice}", fg="red")
        for line in [f"{path}: {message}" for path, message in error.problems] or [str(error)]:
            click.echo(f"    {line}")
        return
    click.echo(f"    {result.output_json}")
    for notice in result.notices:
        click.secho(
            f"    {notice.kind}: " + ": ".join(filter(None, (notice.path, notice.message))), fg="yellow"
        )


async def _count_traffic(session: AsyncSession, state: str) -> None:
    served = Counter(
        [(await session.invoke("order.retrieve", {"id": "ORD-12345678"})).provider for _ in range(40)]
    )
    click.echo(
        f"  {state:29} orders-a: {served['orders-a']:2} calls   orders-b: {served['orders-b']:2} calls"
    )
