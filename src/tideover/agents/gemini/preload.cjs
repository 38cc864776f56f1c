// Node loads this before Gemini CLI.
if (/gemini/.test(process.argv[1] ?? "")) {
  // If a signal interrupts a model call, Gemini CLI deletes from its session all the work on the current prompt.
  // Its session is whole on disk at every moment, so it is safer to die at once.
  for (const signal of ["SIGINT", "SIGTERM", "SIGHUP"]) process.on(signal, () => process.kill(process.pid, "SIGKILL"));

  // Neither its events nor its session say why a reply ended, and its hooks can be off. Each chunk passes here,
  // and so does the output of each hook, whose stop it does not report.
  const [parse, write] = [JSON.parse, process.stdout.write.bind(process.stdout)];
  const print = (event) => write(`${JSON.stringify(event)}\n`);
  JSON.parse = (...given) => {
    const value = parse(...given);
    const { candidates, promptFeedback } = value?.response ?? value ?? {};
    if (value?.continue === false) print({ type: "tideover.stop", reason: value.stopReason });
    if (candidates?.[0]?.content || candidates?.[0]?.finishReason || promptFeedback?.blockReason) {
      const finish = promptFeedback?.blockReason ? "SAFETY" : candidates[0].finishReason;
      print({ type: "tideover.chunk", finish });
    }
    return value;
  };

  // When its context is full it makes no call, and reports the same as after an empty reply.
  for (const channel of ["undici:request:create", "http.client.request.start"]) {
    require("node:diagnostics_channel").subscribe(channel, ({ request }) => {
      if (/:streamGenerateContent/.test(request.path)) print({ type: "tideover.call" });
    });
  }

  // Its tools get the user's own options.
  process.env.NODE_OPTIONS = process.env.NODE_OPTIONS.replace(/ ?--require "[^"]*gemini\/preload\.cjs"/, "");
  if (!process.env.NODE_OPTIONS) delete process.env.NODE_OPTIONS;
}
