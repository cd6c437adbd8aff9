# supervisord's XML-RPC interface behind Reach: the whole gateway, with no code.
server: {grpc: "127.0.0.1:7400"}
agents:
  ops-bot: {key: {env: OPS_BOT_KEY}, roles: [ops]}
roles:
  ops: {allow: [{capabilities: [process.status]}]}
providers:
  supervisord:
    url: http://127.0.0.1:9001
    auth: {type: basic, username: reach, password: {env: SUPERVISOR_PASSWORD}}
capabilities:
  process.status:
    description: Tell whether a supervised process is running.
    effect: read
    input: {name: {type: string, required: true}}
    output: {state: {type: string, required: true}, pid: integer}
    nodes:
      - providers: [supervisord]
        method: POST
        path: /RPC2
        format: xml
        body: {methodCall: {methodName: supervisor.getProcessInfo, params: {param: {value: {string: "{name}"}}}}}
        select: >-
          methodResponse.params.param.value.struct.member |
          {state: [?name=='statename'] | [0].value.string, pid: [?name=='pid'] | [0].value.int}
        errors:
          code: methodResponse.fault.value.struct.member[?name=='faultCode'] | [0].value.int
          map: {10: NOT_FOUND}
