# httpbin, a JSON API, behind Reach. examples/README.md has the commands.
server:
  grpc: 127.0.0.1:7400

agents:
  tester: {key: {env: TESTER_KEY}, roles: [tester]}

roles:
  tester:
    allow:
      - {capabilities: ["httpbin.*"], rate_limit: 10/s}

providers:
  httpbin:
    url: http://127.0.0.1:8080
    auth: {type: bearer, token: {env: HTTPBIN_TOKEN}}
    health: {url: /status/200}

capabilities:
  httpbin.search:
    description: Send a search, and get back what arrived.
    effect: read
    input:
      text: {type: string, required: true}
      limit: {type: integer, default: 10, maximum: 100}
    bind: {user: session.user_id}
    nodes:
      - providers: [httpbin]
        method: GET
        path: /get
        headers: {X-User-Id: "{user}"}
        select: '{query: args, user: headers."X-User-Id", authorization: headers.Authorization}'

  httpbin.submit:
    description: Post an order to an API that speaks camelCase.
    effect: write
    input:
      order_id: {type: string, required: true}
      unit_price: number
    nodes:
      - {providers: [httpbin], method: POST, path: /post, camel_case: true, select: "{sent: data}"}
