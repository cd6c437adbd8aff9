"""The agents behind the gateway. `python back_office.py contracts` prints their entries for reach.yaml."""

import asyncio
import os
import sys
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack
from dataclasses import dataclass

from reach_client import AsyncSession, NotFound
from reach_client.provider import Caller, Provider

GATEWAY = "127.0.0.1:7400"
PORTS = {"orders": 9201, "stock": 9202, "logistics": 9203}
orders, stock, logistics = (Provider(name, GATEWAY, key=os.environ["BACK_OFFICE_KEY"]) for name in PORTS)


@dataclass
class Order:
    sku: str
    cents: int
    parcel: str


ORDERS = {("u-1", "ORD-1"): Order("KETTLE", 24900, "P-77")}
PARCELS = {"P-77": ["left the warehouse", "reached the depot", "reported lost"]}


@orders.capability("order.get", effect="read")
def get_order(order_id: str, caller: Caller) -> Order:
    """Look up one of the customer's orders."""
    if not (order := ORDERS.get((caller.user_id, order_id))):
        raise NotFound("This customer has no such order.")
    return order


@orders.capability("order.refund")
def refund(order_id: str, cents: int, caller: Caller) -> str:
    """Pay part or all of an order back."""
    get_order(order_id, caller).cents -= cents
    return f"refunded {cents} cents"


@stock.capability("stock.count", effect="read")
def count(sku: str) -> int:
    """Count one product's stock."""
    return {"TEAPOT": 12}.get(sku, 0)


@logistics.capability("logistics.report", effect="read", require=["order.get"])
async def report(order_id: str, session: AsyncSession) -> AsyncIterator[str]:
    """Tell the journey of an order's parcel."""
    order = await session.invoke("order.get", {"order_id": order_id})
    for step in PARCELS[order.output["parcel"]]:
        yield step


async def serve() -> None:
    async with AsyncExitStack() as stack:
        for provider, port in zip((orders, stock, logistics), PORTS.values(), strict=True):
            await stack.enter_async_context(provider.serving(port))
        await asyncio.Event().wait()


if sys.argv[1:] == ["contracts"]:
    print("".join(provider.contracts() for provider in (orders, stock, logistics)), end="")
else:
    asyncio.run(serve())
