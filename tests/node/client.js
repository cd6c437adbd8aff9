// Lists the tools and calls one, with an official client: node client.js PACKAGE URL, or PACKAGE COMMAND...
const [sdk, target, ...args] = process.argv.slice(2);
const modules = {
  sdk: ["sdk/client/index.js", "sdk/client/streamableHttp.js", "sdk/client/stdio.js"],
  client: ["client", "client/stdio"],
}[sdk];
const { Client, StreamableHTTPClientTransport, StdioClientTransport } = Object.assign(
  {},
  ...(await Promise.all(modules.map((name) => import(`@modelcontextprotocol/${name}`)))),
);

const headers = { Authorization: `Bearer ${process.env.TEST_AGENT_KEY}`, "Reach-User-Id": "u-7" };
const transport = target.startsWith("http:")
  ? new StreamableHTTPClientTransport(new URL(target), { requestInit: { headers } })
  : new StdioClientTransport({ command: target, args, env: process.env });
const client = new Client({ name: "test", version: "1" });
await client.connect(transport);
const { tools } = await client.listTools();
const result = await client.callTool({ name: "order__get", arguments: { id: 5 } });
await client.close();
console.log(JSON.stringify({ tools, result }));
