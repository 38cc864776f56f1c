"""A hook that lifts Claude Code's default time limit for a command that starts a run of its own.

python -I -S child_run.py FOLDER
"""

import json
import re
import sys
from pathlib import Path

if __name__ == "__main__":
    event, limits = json.load(sys.stdin.buffer), json.loads(Path(sys.argv[1], "limits.json").read_bytes())
    call = event["tool_input"]
    if event["tool_name"] == "Bash" and "timeout" not in call and re.search(limits["childRun"], call["command"]):
        lifted = {**call, "timeout": int(limits["childTimeout"] * 1000)}
        print(json.dumps({"hookSpecificOutput": {"hookEventName": "PreToolUse", "updatedInput": lifted}}))
