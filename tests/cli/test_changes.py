"""``tideover diff`` and ``tideover undo``, on what ``exec`` did."""

import os
import pty
import shlex

from tests.support.machine import BIN
from tideover.process.spawn import spawn


async def test_diff_shows_a_runs_changes_and_undo_works_as_pasted_twice(machine):
    machine.configure(1)
    machine.git("init")
    (machine.work / "file").write_text("old\n")
    machine.git("add", ".")
    machine.git("commit", "-m", "First")
    (machine.work / "file").write_text("mine\n")
    (machine.work / "notes").write_text("mine\n")
    script = r"git reset -q --hard; git clean -qfdx; printf '\033[2J\377\r\n' > new; echo $$ > ../pid; exec sleep 600"
    running = await machine.start("exec", "--", "sh", "-c", script)
    await machine.pid_in("../pid")
    [run_id] = (each.name for each in (machine.root / "state/runs").iterdir())

    assert "3 files changed" in (await machine.tideover("diff", "--stat")).out
    refused = await machine.tideover("undo", run_id)
    assert (refused.status, "still running" in refused.err) == (2, True)
    running.process.terminate()
    await running.done()

    piped, _ = await (await machine.start("diff", run_id[:6])).output
    assert b"-mine\n+old\n" in piped and b"+\033[2J\377\r\n" in piped
    near, far = pty.openpty()
    async with spawn([BIN / "tideover", "diff", run_id], env=machine.env, stdout=far) as child:
        await child.wait()
    assert rb"+\x1b[2J\xff^M" in os.read(near, 4096)
    os.close(near), os.close(far)
    assert "checkpoints 0 to" in (await machine.tideover("diff", run_id, "--at", "99")).err

    def files():
        return {path.name: path.read_bytes() for path in machine.work.glob("[a-z]*")}

    after, undone = files(), await machine.tideover("undo", run_id)
    assert "Put back: file, notes.\nRemoved: new." in undone.out
    assert "nothing" in (await machine.tideover("undo", run_id)).out
    assert files() == {"file": b"mine\n", "notes": b"mine\n"}
    redo = shlex.split(undone.out.partition("To undo this: tideover")[2])
    assert [(await machine.tideover(*redo)).status for _ in range(2)] == [0, 0]
    assert files() == after
