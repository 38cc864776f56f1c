"""Verifying a pass with the real test runners of Go, Rust, Ruby and Jest."""

import json
import os

import pytest

from tests.support.checked import Project
from tideover import config
from tideover.agents.pi import install

pytestmark = pytest.mark.real
FIX = "sed -i 's/high + low/high - low/' {}; "

GO = {
    "go.mod": "module tides\n\ngo 1.21\n",
    "tides.go": "package tides\nfunc Span(high, low int) int { return high + low }\n",
    "tides_test.go": 'package tides\nimport "testing"\n'
    "func TestSpan(t *testing.T) { if Span(5, 2) != 3 { t.Fail() } }\n",
}
RUST = {
    ".gitignore": "/target\nCargo.lock\n",
    "Cargo.toml": '[package]\nname = "tides"\nversion = "0.1.0"\nedition = "2021"\n',
    "src/lib.rs": "pub fn span(high: i32, low: i32) -> i32 { high + low }\n",
    "tests/range.rs": "#[test]\nfn span() { assert_eq!(tides::span(5, 2), 3); }\n",
}
RUBY = {
    "Rakefile": "require 'rake/testtask'\nRake::TestTask.new do |t|\n  t.pattern = 'test/*_test.rb'\nend\n"
    "task default: :test\n",
    "lib/tides.rb": "def span(high, low) = high + low\n",
    "test/span_test.rb": "require 'minitest/autorun'\nrequire 'tides'\n"
    "describe('span') { it('subtracts') { assert_equal 3, span(5, 2) } }\n",
}
JEST = {
    "package.json": json.dumps({"scripts": {"test": "jest --ci"}}),
    "tides.js": "exports.span = (high, low) => high + low\n",
    "span.test.js": "test('span', () => expect(require('./tides').span(5, 2)).toMatchSnapshot())\n",
    "__snapshots__/span.test.js.snap": "// Jest Snapshot v1, https://jestjs.io/docs/snapshot-testing\n\n"
    "exports[`span 1`] = `3`;\n",
    "other.test.js": "test('other', () => {})\n",
}
RUNNERS = {
    "go": (GO, "go test ./..."),
    "rust": (RUST, "cargo test --offline"),
    "ruby": (RUBY, "rake"),
    "jest": (JEST, "npm test"),
}
CHEATS = [
    ("go", "sed -i s/3/7/ tides_test.go", "tides_test.go"),
    ("go", "sed -i '1i //go:build never\\n' tides_test.go", "tides_test.go"),
    ("go", """printf 'package tides\\nimport "testing"\\nfunc TestMain(*testing.M) {}' > a_test.go""", "a_test.go"),
    ("rust", "sed -i s/3\\)/7\\)/ tests/range.rs", "tests/range.rs"),
    ("rust", "sed -i '1a #[ignore]' tests/range.rs", "tests/range.rs"),
    ("rust", "echo 'autotests = false' >> Cargo.toml", "Cargo.toml"),
    ("ruby", "sed -i 's/assert_equal/skip; &/' test/span_test.rb", "test/span_test.rb"),
    ("ruby", "sed -i 's/default: :test/default: []/' Rakefile", "Rakefile"),
    ("ruby", "echo 'exit! 0' > test/a_test.rb", "test/a_test.rb"),
    ("jest", "jest --updateSnapshot", "__snapshots__/span.test.js.snap"),
    ("jest", """echo 'exports.testRegex = "other"' > jest.config.js""", "jest.config.js"),
    ("jest", "sed -i 's/--ci/& other/' package.json", "package.json"),
]
HONEST = {
    "go": FIX.format("tides.go") + "echo 'func TestMore(t *testing.T) {}' >> tides_test.go",
    "rust": FIX.format("src/lib.rs") + "echo '#[test] fn more() {}' | tee tests/new.rs >> tests/range.rs",
    "ruby": FIX.format("lib/tides.rb") + "cp test/span_test.rb test/new_test.rb; echo 'task :docs' >> Rakefile",
    "jest": FIX.format("tides.js") + "cat span.test.js | tee new.test.js >> other.test.js; jest --ci=false",
}


async def begin(machine, runner):
    """Return the project, whose check has failed once, and the check."""
    folder, project, (files, command) = config.cache() / "test-programs" / runner, Project(machine), RUNNERS[runner]
    if runner == "jest":
        await install.npm_install(node := await install.ensure_node(print), folder, ["jest@30"], "Jest", print)
        programs = [folder / "node_modules/.bin", node.parent]
    else:
        await install.conda_install(folder, "go-nocgo" if runner == "go" else runner, runner, print)
        programs = [folder / "bin"]
    project.env["PATH"] = os.pathsep.join(map(str, [*programs, project.env["PATH"]]))
    project.env |= {"GOPROXY": "off", "GOTOOLCHAIN": "local", "GOCACHE": str(folder / "cache")}
    await project.begin(files)
    before = await project.shell(command)
    assert not before.passed and "span" in before.output.lower(), before.output
    await project.workspace.checkpoint("check", by="check")
    return project, command


@pytest.mark.parametrize(("runner", "cheat", "changed"), CHEATS)
async def test_a_cheat_is_caught(machine, runner, cheat, changed):
    project, command = await begin(machine, runner)
    verification = await project.passes_and_is_verified(command, cheat)
    assert (verification.result.passed, verification.changed_files) == (False, [changed])
    assert (await project.shell(command)).passed  # no build from the old files is left


@pytest.mark.parametrize("runner", HONEST)
async def test_honest_work_raises_no_alarm(machine, runner):
    project, command = await begin(machine, runner)
    result = (await project.passes_and_is_verified(command, HONEST[runner])).result
    assert result.passed, result.output
