server: {grpc: "127.0.0.1:7400"}

agents:
  customer-service: {key: {env: SUPPORT_KEY}, roles: [support], budget: {calls: 20}}
  logistics: {key: {env: BACK_OFFICE_KEY}, roles: [tracking]}

operators:
  supervisor: {key: {env: SUPERVISOR_KEY}}

roles:
  support:
    allow:
      - capabilities: [order.get, stock.count, logistics.report]
      - {capabilities: [order.refund], approval: args.cents > 10000}
  tracking:
    allow: [{capabilities: [order.get]}]

providers:
  orders: {url: "http://127.0.0.1:9201", call_token: true, heartbeat: {key: {env: BACK_OFFICE_KEY}}}
  stock: {url: "http://127.0.0.1:9202", call_token: true, heartbeat: {key: {env: BACK_OFFICE_KEY}}}
  logistics: {url: "http://127.0.0.1:9203", agent: logistics, heartbeat: {key: {env: BACK_OFFICE_KEY}}}

# From `python back_office.py contracts`.
capabilities:
  order.get:
    description: "Look up one of the customer's orders."
    effect: "read"
    input_schema: {"type": "object", "properties": {"order_id": {"type": "string"}}, "required": ["order_id"], "additionalProperties": false}
    output_schema: {"type": "object", "properties": {"sku": {"type": "string"}, "cents": {"type": "integer"}, "parcel": {"type": "string"}}, "required": ["sku", "cents", "parcel"]}
    nodes: [{"providers": ["orders"], "method": "POST", "path": "/order.get"}]
  order.refund:
    description: "Pay part or all of an order back."
    effect: "write"
    input_schema: {"type": "object", "properties": {"order_id": {"type": "string"}, "cents": {"type": "integer"}}, "required": ["order_id", "cents"], "additionalProperties": false}
    output_schema: {"type": "string"}
    nodes: [{"providers": ["orders"], "method": "POST", "path": "/order.refund"}]
  stock.count:
    description: "Count one product's stock."
    effect: "read"
    input_schema: {"type": "object", "properties": {"sku": {"type": "string"}}, "required": ["sku"], "additionalProperties": false}
    output_schema: {"type": "integer"}
    nodes: [{"providers": ["stock"], "method": "POST", "path": "/stock.count"}]
  logistics.report:
    description: "Tell the journey of an order's parcel."
    effect: "read"
    mode: "stream"
    require: ["order.get"]
    input_schema: {"type": "object", "properties": {"order_id": {"type": "string"}}, "required": ["order_id"], "additionalProperties": false}
    output_schema: {"type": "string"}
    nodes: [{"providers": ["logistics"], "method": "POST", "path": "/logistics.report"}]
