# The command hook of Claude Code, Codex and Gemini CLI, which share one format for hooks. See hooks.py.
#
#     sh hook.sh FOLDER EVENT [COMMAND...]
#
# The event's JSON comes on standard input. COMMAND gets it if the call may start a run of its own.
# This runs twice for every tool call, so its usual path starts nothing but cat.
folder=$1 name=$2
shift 2
event=$(command -p cat)
context=

case $name in
SessionStart | BeforeAgent)
    : >"$folder/started"
    [ -s "$folder/briefing" ] && context=$(command -p cat "$folder/briefing")
    ;;
PreToolUse | BeforeTool)
    trap 'echo Interrupted. >&2; exit 2' TERM INT HUP # an agent runs the tool if its hook merely dies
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
