# The command hook of Claude Code, Codex and Gemini CLI, which share one format for hooks. See hooks.py.
#
#     sh hook.sh FOLDER EVENT [COMMAND...]
#
# The event's JSON comes on standard input. COMMAND gets it if the call may start a run of its own.
# This runs twice for every tool call, so its usual path starts no further process.
folder=$1 name=$2
shift 2
context=

case $name in
SessionStart | BeforeAgent)
    command -p cat >/dev/null
    : >"$folder/started"
    [ -s "$folder/briefing" ] && context=$(command -p cat "$folder/briefing")
    ;;
PreToolUse | BeforeTool)
    IFS= read -r event
    # An agent runs the tool if its hook merely dies, and calls the model again if the hook refuses before the agent
    # has seen the same signal.
    trap 'trap "" TERM INT HUP; command -p sleep 1; echo Interrupted. >&2; exit 2' TERM INT HUP
    while [ -e "$folder/hold" ]; do command -p sleep 0.05 || command -p sleep 1; done
    if [ -s "$folder/tools-off" ]; then
        command -p cat "$folder/tools-off" >&2
        exit 2
    fi
    case $#:$event in
    0:*) ;;
    *'"command":'*'tideover '*) printf %s "$event" | "$@" "$folder" ;;
    esac
    ;;
*)
    [ ! -e "$folder/hold-next" ] || command -p mv "$folder/hold-next" "$folder/hold" 2>/dev/null
    set -- "$folder"/notice-*
    # An agent complains of a hook that has not read its input.
    [ -e "$1" ] || { [ -x /bin/cat ] && exec /bin/cat; command -p cat; exit; } >/dev/null
    event=$(command -p cat)
    for file in "$folder"/notice-*; do
        [ -e "$file" ] && text=$(command -p cat "$file") || continue
        case $event in
        # A sub-agent is told too, but the notice is kept until the main agent has had it.
        *'"agent_id":"'*'"tool_name":'*) ;;
        *) command -p rm "$file" || continue ;; # a parallel call has taken it
        esac
        context=${context:+$context\\n\\n}$text
    done 2>/dev/null
    ;;
esac

[ -z "$context" ] || printf '{"hookSpecificOutput":{"hookEventName":"%s","additionalContext":"%s"}}\n' "$name" "$context"
