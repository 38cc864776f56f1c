// tideover's extension for pi. Prompts reach it as "/tideover {json}".
import { randomUUID } from "node:crypto";
import { openHooks } from "../hooks.mjs";

const REISSUE = "tideover-reissue";
const ABOUT_LIMITS = /ratelimit|^retry-after|^x-codex-(primary|secondary|credits)-|^date$/i;
const INTERRUPTED = /Command (aborted|exited with code 143)$/;
const UNKNOWN_RESULT =
  "This call was interrupted, so its result is unknown. It may have taken effect " +
  "in part or in full, and it has not been run again. Check the current state before you repeat it.";

export default function (pi) {
  const hooks = openHooks(process.env.TIDEOVER_HOOKS);
  let tagCalls;
  let call;

  pi.registerCommand("tideover", {
    description: "Prompts from tideover",
    handler: async (json) => {
      const order = JSON.parse(json);
      tagCalls = order.tagCalls;
      // Unlike a plain prompt, this is never taken for a command or a template.
      if (order.say !== null) pi.sendUserMessage(order.say);
      else pi.sendMessage({ customType: REISSUE, content: [], display: false }, { triggerTurn: true });
    },
  });

  // Each request to the proxy has a tag, by which the run finds the proxy's verdict on it.
  const newCall = (_event, ctx) => {
    if (!tagCalls) return;
    call = randomUUID();
    ctx.ui.setStatus("tideover-call", call);
  };
  pi.on("turn_start", newCall);
  pi.on("session_before_compact", newCall);
  pi.on("before_provider_headers", (event) => {
    if (call) event.headers["x-tideover-call"] = call;
  });

  // Only the headers tell when a usage limit is reset, and whether a subscription has gone on at paid rates.
  pi.on("after_provider_response", ({ status, headers }, ctx) => {
    const limits = Object.entries(headers ?? {}).filter(([name]) => ABOUT_LIMITS.test(name));
    ctx.ui.setStatus("tideover-response", JSON.stringify({ status, headers: Object.fromEntries(limits) }));
  });

  pi.on("context_with_system", (event) => ({
    messages: withAllResults(event.messages.filter((message) => message.customType !== REISSUE)),
  }));

  pi.on("tool_call", async (event, ctx) => {
    await hooks.released(ctx.signal);
    // Blocking here leaves the request's tools, and so the provider's prompt cache, as they were.
    const reason = hooks.toolsOff();
    if (reason) return { block: true, reason };
    if (event.toolName === "bash") event.input.timeout ??= hooks.timeout(event.input.command);
  });

  // Notices follow a turn's tool results. At any other time they could change a re-issued turn,
  // or cause one more reply, which would replace the final answer.
  pi.on("turn_end", (event) => {
    const content = event.toolResults?.length ? hooks.notices() : "";
    if (content) pi.sendMessage({ customType: "tideover-notice", content, display: true }, { deliverAs: "steer" });
  });
}

// A tool call has no result if pi was killed while it ran, and a misleading one if pi was told to stop.
function withAllResults(messages) {
  return messages.flatMap((message, index) => {
    if (message.role === "toolResult" && message.isError && INTERRUPTED.test(message.content.at(-1)?.text)) {
      return [{ ...message, content: [...message.content, { type: "text", text: UNKNOWN_RESULT }] }];
    }
    if (message.role !== "assistant" || ["error", "aborted"].includes(message.stopReason)) return [message];
    const answered = new Set();
    for (let next = index + 1; next < messages.length && messages[next].role !== "assistant"; next++) {
      answered.add(messages[next].toolCallId);
    }
    const unknown = message.content
      .filter((part) => part.type === "toolCall" && !answered.has(part.id))
      .map((part) => ({
        role: "toolResult",
        toolCallId: part.id,
        toolName: part.name,
        content: [{ type: "text", text: UNKNOWN_RESULT }],
        isError: true,
        timestamp: message.timestamp,
      }));
    return [message, ...unknown];
  });
}
