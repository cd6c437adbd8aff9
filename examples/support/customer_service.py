"""A customer asks where their order is. A script stands in for the model. Given a call id, it follows it."""

import os
import sys

from reach_client import Session

with Session("127.0.0.1:7400", key=os.environ["SUPPORT_KEY"], user_id="u-1") as session:
    if sys.argv[1:]:
        print(session.follow(sys.argv[1]).result().output)
        sys.exit()

    order = session.invoke("order.get", {"order_id": "ORD-1"}).output
    for step in session.start("logistics.report", {"order_id": "ORD-1"}).chunks():
        print("parcel:", step)
    left = session.invoke("stock.count", {"sku": order["sku"]}).output
    print(f"{order['sku']}: {left} in stock")

    refund = session.start("order.refund", {"order_id": "ORD-1", "cents": order["cents"]})
    print("refund:", refund.status().state)
