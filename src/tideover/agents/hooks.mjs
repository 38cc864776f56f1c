// The hooks' side of hooks.py, for OpenCode's plugin and pi's extension.
import { existsSync, readdirSync, readFileSync, renameSync, unlinkSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { setTimeout as sleep } from "node:timers/promises";

const HOLD_POLL_MS = 20;

export function openHooks(folder) {
  const read = (name) => readFileSync(join(folder, name), "utf8");
  const unlessGone = (action) => {
    try {
      return action();
    } catch {
      return "";
    }
  };
  const limits = JSON.parse(read("limits.json"));
  writeFileSync(join(folder, "started"), "");
  return {
    async released(signal) {
      while (existsSync(join(folder, "hold")) && !signal?.aborted) await sleep(HOLD_POLL_MS);
    },
    // The reason, or nothing while tools are on.
    toolsOff: () => unlessGone(() => read("tools-off")),
    // In seconds, for a command for which the model has named no limit.
    timeout: (command) => (new RegExp(limits.childRun).test(command) ? limits.childTimeout : limits.toolTimeout),
    // After a tool: all that wait, as one text. With keep, they go on waiting.
    notices({ keep = false } = {}) {
      unlessGone(() => renameSync(join(folder, "hold-next"), join(folder, "hold")));
      const take = (name) => {
        const text = JSON.parse(`"${read(name)}"`);
        if (!keep) unlinkSync(join(folder, name));
        return text;
      };
      const names = [...unlessGone(() => readdirSync(folder))].filter((name) => name.startsWith("notice-")).sort();
      return names.map((name) => unlessGone(() => take(name))).filter(Boolean).join("\n\n");
    },
  };
}
