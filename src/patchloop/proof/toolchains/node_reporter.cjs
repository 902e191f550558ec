// Reports on each test as a line of JSON: [status, file, titles, output, seconds].
// It is a reporter for node's own runner, and with `mocha` in its name one for Mocha.
const fs = require("fs");
const path = require("path");

const log = path.join(__dirname, "node.jsonl");
const write = (...event) => fs.appendFileSync(log, JSON.stringify(event) + "\n");
const explain = (error) => String(error?.stack ?? error?.message ?? error ?? "");

async function* forNode(events) {
  const titles = new Map();
  const printed = new Map();
  let running;
  for await (const { type, data } of events) {
    // Node 26 gives a relative `file` in output events and an absolute one in results.
    const file = data.file && path.resolve(data.file.replace(/^file:\/\//, ""));
    if (type === "test:stderr" || type === "test:stdout") {
      printed.set(file, ((printed.get(file) ?? "") + data.message).slice(-4000));
      yield data.message;
    } else if (type === "test:start") {
      // `file` is where `test()` was called, which for a subtest may be a helper.
      if (data.nesting === 0) running = file;
      titles.set(running, [...(titles.get(running) ?? []).slice(0, data.nesting), data.name]);
    } else if (type === "test:pass" || type === "test:fail") {
      const { error, duration_ms, type: kind } = data.details;
      if (data.nesting === 0 && path.resolve(data.name) === file) {
        if (error) write("unbuilt", file, [], printed.get(file) ?? explain(error), 0);
      } else if (kind !== "suite" || (error && error.failureType !== "subtestsFailed")) {
        const status = data.skip || data.todo ? "skipped" : error ? "failed" : "passed";
        const names = [...titles.get(running).slice(0, data.nesting), data.name];
        write(status, running, names, explain(error?.cause ?? error), duration_ms / 1000);
      }
    }
  }
}

function ForMocha(runner) {
  const report = (status) => (test, error) =>
    write(status, test.file, test.titlePath(), explain(error), (test.duration ?? 0) / 1000);
  runner.on("pass", report("passed")).on("fail", report("failed")).on("pending", report("skipped"));
}

module.exports = __filename.endsWith("mocha.cjs") ? ForMocha : forNode;
