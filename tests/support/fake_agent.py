"""A fake agent for the Claude Code, Codex and ACP protocols. Usage: `fake_agent.py PROTOCOL`.

Like the real agents, it stores conversations on disk, sends the full conversation to a model and
executes the returned calls. The model is the `ScriptedAgentModel` at $MODEL_URL; without that
variable the agent is signed out. It reports the version $VERSION, by default a tested one, and has
no sandbox.
"""

import json
import os
import queue
import shlex
import socket
import subprocess
import sys
import threading

MODEL_URL = os.environ.get("MODEL_URL")
STORE_DIRECTORY = os.path.expanduser("~/.fake-agent")
incoming_messages = queue.Queue()


def send_message(**message):
    print(json.dumps(message), flush=True)


def request_model_step(history):
    body = json.dumps({"history": history}).encode()
    request_head = b"POST /fake-agent HTTP/1.0\r\ncontent-length: %d\r\n\r\n" % len(body)
    with socket.create_connection(("127.0.0.1", int(MODEL_URL.rpartition(":")[2]))) as connection:
        connection.sendall(request_head + body)
        return json.loads(connection.makefile("rb").read().partition(b"\r\n\r\n")[2])


class FakeAgent:
    def open_conversation(self, resumed_id=None, new_id=None):
        self.id = resumed_id or new_id or os.urandom(8).hex()
        self.path = f"{STORE_DIRECTORY}/{self.id}"
        os.makedirs(STORE_DIRECTORY, exist_ok=True)
        return not resumed_id or os.path.exists(self.path)

    def append_history(self, *items):
        with open(self.path, "a") as file:
            file.writelines(json.dumps(item) + "\n" for item in items)

    def run_turn(self, prompt):
        """Run one turn for `prompt` and return its outcome: "end", "limit" or "interrupted"."""
        self.append_history(prompt)
        while True:
            with open(self.path) as file:
                step = request_model_step([json.loads(line) for line in file])
            self.report_usage_window(step)
            if "text" not in step:
                return "limit"
            if step["is_stalled"]:
                self.stream_text(step["text"][:4])
                incoming_messages.get()
                return "interrupted"
            self.stream_text(step["text"][:4])
            self.stream_text(step["text"][4:])
            self.complete_text(step["text"])
            self.append_history(step["text"])
            if not step["calls"]:
                return "end"
            calls = {f"call_{os.urandom(4).hex()}": call for call in step["calls"]}
            for call_id, call in calls.items():
                self.announce_call(call_id, call)
            for call_id, call in calls.items():
                is_allowed = self.request_permission(call_id, call)
                output = self.execute_call(call) if is_allowed else "Declined."
                self.append_history(call, output)
                self.report_result(call_id, call, output, is_allowed)

    def execute_call(self, call):
        if call["name"] == "run":
            return subprocess.run(
                ["sh", "-c", call["command"]], capture_output=True
            ).stdout.decode()
        if call["name"] == "read":
            with open(call["path"]) as file:
                return file.read()
        with open(call["path"], "w") as file:
            file.write(call["content"])
        return "Written."

    def complete_text(self, text):
        pass

    def report_usage_window(self, step):
        pass


class FakeClaudeCode(FakeAgent):
    def __init__(self):
        flags = dict(argument.split("=", 1) for argument in sys.argv if "=" in argument)
        if not self.open_conversation(flags.get("--resume"), flags.get("--session-id")):
            send_message(type="result", is_error=True, errors=["No conversation found"])
            sys.exit(1)
        if "--session-id" in flags:
            self.append_history(flags.get("--system-prompt") or flags["--append-system-prompt"])

    def handle_message(self, message):
        if message.get("request", {}).get("subtype") == "list_permission_rules":
            reply = {"subtype": "success", "response": {"state": {"rules": []}}}
            send_message(type="control_response", response=reply)
        elif message["type"] == "control_request":
            account = {"tokenSource": "CLAUDE_CODE_OAUTH_TOKEN" if MODEL_URL else "none"}
            response = {"account": account, "models": [{"value": "default", "resolvedModel": "m1"}]}
            response["claude_code_version"] = os.environ.get("VERSION", "2.1.361")
            reply = {
                "subtype": "success",
                "request_id": message["request_id"],
                "response": response,
            }
            send_message(type="control_response", response=reply)
        elif message["type"] == "assistant":
            self.append_history(message["message"])
        elif message.get("shouldQuery") is False:
            self.append_history(message["message"])
            send_message(type="result", subtype="success", is_error=False, result="")
        else:
            assert message["client_composed"]
            self.finish_turn(self.run_turn(message["message"]))

    def finish_turn(self, outcome):
        result_fields = {"usage": {"input_tokens": 100, "output_tokens": 9}}
        if outcome == "limit":
            text = "You've hit your 5-hour limit"
            message = {"model": "<synthetic>", "content": [{"type": "text", "text": text}]}
            send_message(type="assistant", message=message, error="rate_limit")
            result_fields = {"api_error_status": 429, "result": text}
        send_message(type="result", subtype="success", is_error=outcome != "end", **result_fields)

    def report_usage_window(self, step):
        windows = {
            "five_hour": {"utilization": step["used_fraction"], "resetsAt": step["resets_at"]}
        }
        status = "allowed" if step["used_fraction"] < 1 else "rejected"
        limit = {"status": status, "resetsAt": step["resets_at"], "unifiedWindows": windows}
        send_message(type="rate_limit_event", rate_limit_info=limit)

    def stream_text(self, text):
        delta = {"type": "text_delta", "text": text}
        send_message(type="stream_event", event={"type": "content_block_delta", "delta": delta})

    def send_block(self, role, **block):
        send_message(type=role, message={"role": role, "content": [block]})

    def complete_text(self, text):
        self.send_block("assistant", type="text", text=text)

    def to_native_call(self, call):
        if call["name"] == "run":
            return "Bash", {"command": call["command"]}
        content = {"content": call["content"]} if "content" in call else {}
        return call["name"].title(), {"file_path": call["path"], **content}

    def announce_call(self, call_id, call):
        name, arguments = self.to_native_call(call)
        self.send_block("assistant", type="tool_use", id=call_id, name=name, input=arguments)

    def request_permission(self, call_id, call):
        name, arguments = self.to_native_call(call)
        request = {"tool_name": name, "input": arguments, "tool_use_id": call_id}
        send_message(
            type="control_request", request_id="r", request={"subtype": "can_use_tool", **request}
        )
        return incoming_messages.get()["response"].get("response", {}).get("behavior") == "allow"

    def report_result(self, call_id, call, output, is_allowed):
        self.send_block(
            "user", type="tool_result", tool_use_id=call_id, content=output, is_error=not is_allowed
        )


class FakeRpcAgent(FakeAgent):
    def handle_message(self, message):
        self.request_id = message.get("id")
        if self.request_id is not None and "method" in message:
            self.handle_request(message["method"], message["params"])

    def send_result(self, **result):
        send_message(id=self.request_id, result=result)

    def send_error(self, code, text):
        send_message(id=self.request_id, error={"code": code, "message": text})

    def send_request(self, method, **params):
        send_message(id=0, method=method, params=params)
        return incoming_messages.get().get("result", {})


class FakeCodex(FakeRpcAgent):
    def handle_request(self, method, params):
        match method:
            case _ if method == os.environ.get("UNKNOWN_METHOD"):
                self.send_error(-32601, "Method not found")
            case "initialize":
                self.send_result(
                    userAgent=f"segue/{os.environ.get('VERSION', '0.182.0')} (Linux 7.3.1)"
                )
            case "command/exec":
                process = subprocess.run(params["command"], capture_output=True, text=True)
                self.send_result(
                    exitCode=process.returncode, stdout=process.stdout, stderr=process.stderr
                )
            case "account/read":
                self.send_result(
                    account={"type": "chatgpt"} if MODEL_URL else None, requiresOpenaiAuth=True
                )
            case "model/list":
                self.send_result(data=[{"id": "m1"}], nextCursor=None)
            case "thread/resume" if not self.open_conversation(params["threadId"]):
                self.send_error(-32600, "no rollout found")
            case "thread/start" | "thread/resume":
                if method == "thread/start":
                    self.open_conversation()
                    self.append_history(
                        params.get("baseInstructions") or params["developerInstructions"]
                    )
                access = params["config"]["permissions"]["segue"]["filesystem"]
                self.can_write = access.get(params["cwd"]) == "write"
                self.can_read = params["approvalPolicy"] != "untrusted"
                self.send_result(thread={"id": self.id})
            case "thread/inject_items":
                self.append_history(*params["items"])
                self.send_result()
            case "turn/start":
                self.send_result(turn={"id": "t"})
                self.finish_turn(self.run_turn(params["input"]))
            case _:
                self.send_result(config={})

    def finish_turn(self, outcome):
        last_usage = {"inputTokens": 100, "outputTokens": 9}
        token_usage = {"last": last_usage, "total": {"totalTokens": os.path.getsize(self.path)}}
        self.send_notification("thread/tokenUsage/updated", tokenUsage=token_usage)
        error = {"message": "You've hit your usage limit.", "codexErrorInfo": "usageLimitExceeded"}
        status = {"end": "completed", "limit": "failed"}.get(outcome, outcome)
        self.send_notification("turn/completed", turn={"status": status, "error": error})

    def send_notification(self, method, **params):
        send_message(method=method, params={"threadId": self.id, "turnId": "t", **params})

    def report_usage_window(self, step):
        usage_window = {"usedPercent": step["used_fraction"] * 100, "resetsAt": step["resets_at"]}
        limits = {"primary": usage_window | {"windowDurationMins": 300}, "secondary": None}
        self.send_notification("account/rateLimits/updated", rateLimits=limits)

    def stream_text(self, text):
        self.send_notification("item/agentMessage/delta", delta=text)

    def complete_text(self, text):
        self.send_notification(
            "item/completed", item={"type": "agentMessage", "id": "m", "text": text}
        )

    def create_item(self, call_id, call):
        if call["name"] == "write":
            change = {"path": call["path"], "kind": {"type": "add"}, "diff": call["content"]}
            return {"type": "fileChange", "id": call_id, "changes": [change]}
        command = shlex.join(["/bin/bash", "-lc", call.get("command") or f"cat {call['path']}"])
        return {"type": "commandExecution", "id": call_id, "command": command, "cwd": os.getcwd()}

    def announce_call(self, call_id, call):
        self.send_notification("item/started", item=self.create_item(call_id, call))

    def request_permission(self, call_id, call):
        if {"read": self.can_read, "write": self.can_write}.get(call["name"]):
            return True
        item = self.create_item(call_id, call)
        method, command = f"item/{item['type']}/requestApproval", item.get("command")
        return (
            self.send_request(method, itemId=call_id, command=command).get("decision") == "accept"
        )

    def report_result(self, call_id, call, output, is_allowed):
        result_fields = {
            "status": "completed" if is_allowed else "declined",
            "aggregatedOutput": output,
        }
        self.send_notification(
            "item/completed", item=self.create_item(call_id, call) | result_fields
        )


class FakeAcpAgent(FakeRpcAgent):
    def handle_request(self, method, params):
        match method:
            case "initialize":
                self.send_result(protocolVersion=1, agentCapabilities={"loadSession": True})
            case "session/new" if not MODEL_URL:
                self.send_error(-32000, "Authentication required")
            case "session/new" | "session/load" if not self.open_conversation(
                params.get("sessionId")
            ):
                self.send_error(-32602, "Unknown session")
            case "session/new" | "session/load":
                if method == "session/load":
                    self.stream_text("An old answer, replayed.")
                modes = {"availableModes": [{"id": "default"}, {"id": "plan"}]}
                models = {"availableModels": [{"modelId": "m1"}]}
                self.send_result(sessionId=self.id, modes=modes, models=models)
            case "session/prompt":
                outcome = self.run_turn(params["prompt"])
                if outcome == "limit":
                    self.send_error(429, "Rate limit exceeded. Try again later.")
                else:
                    reason = "end_turn" if outcome == "end" else "cancelled"
                    self.send_result(
                        stopReason=reason, usage={"inputTokens": 100, "outputTokens": 9}
                    )
            case _:
                self.send_result()

    def send_update(self, kind, /, **fields):
        update = {"sessionUpdate": kind, **fields}
        send_message(method="session/update", params={"sessionId": self.id, "update": update})

    def stream_text(self, text):
        self.send_update("agent_message_chunk", content={"type": "text", "text": text})

    def announce_call(self, call_id, call):
        kind = {"run": "execute", "write": "edit", "read": "read"}[call["name"]]
        self.send_update("tool_call", toolCallId=call_id, kind=kind, status="pending", rawInput={})

    def request_permission(self, call_id, call):
        tool_call = {"toolCallId": call_id, "rawInput": call}
        if "path" in call:
            tool_call["locations"] = [{"path": call["path"]}]
        if "content" in call:
            tool_call["content"] = [
                {"type": "diff", "path": call["path"], "newText": call["content"]}
            ]
        kinds = ("allow_always", "allow_once", "reject_once")
        options = [{"optionId": str(n), "kind": kind} for n, kind in enumerate(kinds)]
        answer = self.send_request(
            "session/request_permission", toolCall=tool_call, options=options
        )
        return answer.get("outcome", {}).get("optionId") == "1"

    def report_result(self, call_id, call, output, is_allowed):
        content = [{"type": "content", "content": {"type": "text", "text": output}}]
        status = "completed" if is_allowed else "failed"
        self.send_update("tool_call_update", toolCallId=call_id, status=status, content=content)


def process_messages(agent):
    while True:
        agent.handle_message(incoming_messages.get())


if __name__ == "__main__":
    agent = {"claude-code": FakeClaudeCode, "codex": FakeCodex, "acp": FakeAcpAgent}[sys.argv[1]]()
    threading.Thread(target=process_messages, args=(agent,), daemon=True).start()
    for line in sys.stdin:
        incoming_messages.put(json.loads(line))
    os._exit(0)
