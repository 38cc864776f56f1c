// Node loads this before Gemini CLI.
if (/gemini/.test(process.argv[1] ?? "")) {
  // If a signal interrupts a model call, Gemini CLI deletes from its session all the work on the current prompt.
  // Its session is whole on disk at every moment, so it is safer to die at once.
  for (const signal of ["SIGINT", "SIGTERM", "SIGHUP"]) process.on(signal, () => process.kill(process.pid, "SIGKILL"));

  // Neither its events nor its session say why a reply ended, and its hooks can be off. Each chunk passes here.
  const [parse, write] = [JSON.parse, process.stdout.write.bind(process.stdout)];
  JSON.parse = (...given) => {
    const value = parse(...given);
    const { candidates, promptFeedback } = value?.response ?? value ?? {};
    if (candidates?.[0]?.content || candidates?.[0]?.finishReason || promptFeedback?.blockReason) {
      const finish = promptFeedback?.blockReason ? "SAFETY" : candidates[0].finishReason;
      write(`${JSON.stringify({ type: "tideover.chunk", finish })}\n`);
    }
    return value;
  };

  // Its tools get the user's own options.
  process.env.NODE_OPTIONS = process.env.NODE_OPTIONS.replace(/ ?--require "[^"]*gemini\/preload\.cjs"/, "");
  if (!process.env.NODE_OPTIONS) delete process.env.NODE_OPTIONS;
}
