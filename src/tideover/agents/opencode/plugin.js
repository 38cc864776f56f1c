// tideover's hooks inside OpenCode.
import { setTimeout as sleep } from "node:timers/promises";
import { openHooks } from "../hooks.mjs";

const MAX_CUTS = 3;
const PAUSE_MS = 5000;

export const Tideover = async () => {
  // An OpenCode that one of the tools starts inherits our settings, but is not the agent that we drive.
  if (!process.env.TIDEOVER_HOOKS) return {};
  const hooks = openHooks(process.env.TIDEOVER_HOOKS);
  let mainSession;
  // With any plugin, OpenCode first waits for an npm install. This one needs none, so route.py has made it fail at once.
  if (process.env.TIDEOVER_NPM_OFFLINE) {
    delete process.env.TIDEOVER_NPM_OFFLINE;
    delete process.env.npm_config_offline;
  }

  // OpenCode's own events name the session only once the model replies, a tool only once it has ended, and no retry.
  const print = (type, sessionID, fields) => {
    if (sessionID === mainSession) process.stdout.write(`${JSON.stringify({ type, sessionID, ...fields })}\n`);
  };

  return {
    "shell.env": async (_input, output) => {
      output.env.TIDEOVER_HOOKS = "";
    },
    "chat.message": async ({ sessionID }, { message }) => {
      mainSession ??= sessionID;
      print("tideover.session", sessionID, { model: message?.model?.modelID });
    },
    event: async ({ event: { type, properties } }) => {
      const { part } = properties ?? {};
      if (type === "message.part.updated" && part.type === "step-finish" && part.sessionID !== mainSession) {
        print("tideover.subagent", mainSession, { part });
      }
      if (type !== "session.status") return;
      const { sessionID, status } = properties;
      if (status.type === "retry") print("tideover.retry", sessionID, { retry: status });
      if (status.type === "idle") print("tideover.idle", sessionID);
    },
    "experimental.session.compacting": async ({ sessionID }) => print("tideover.compacting", sessionID),
    // After a cut stream OpenCode asks again at once. The pause lets tideover end it before a new turn has begun.
    "experimental.chat.messages.transform": async (_input, { messages }) => {
      const cuts = messages.slice(-MAX_CUTS).filter(({ info }) => info.finish === "unknown");
      if (cuts.length === MAX_CUTS) await sleep(PAUSE_MS);
    },
    "tool.execute.before": async ({ tool, sessionID, callID }, { args }) => {
      await hooks.released();
      const toolsOff = hooks.toolsOff();
      if (toolsOff) throw new Error(toolsOff);
      print("tideover.tool", sessionID, { tool, callID, args });
      if (tool === "bash") args.timeout ??= Math.ceil(hooks.timeout(args.command) * 1000);
    },
    "tool.execute.after": async ({ sessionID }, result) => {
      if (typeof result?.output !== "string") return;
      // A sub-agent is told too, but a notice is kept until the main agent has had it.
      const notices = hooks.notices({ keep: sessionID !== mainSession });
      if (!notices) return;
      result.metadata = { ...result.metadata, tideoverNotice: `\n\n${notices}` };
      result.output += result.metadata.tideoverNotice;
    },
  };
};
