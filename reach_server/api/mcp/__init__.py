"""The MCP front door. Only `server`, `streamable` and `stdio` import the SDK, which is slow and large."""
