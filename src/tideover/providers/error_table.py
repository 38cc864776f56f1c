"""Providers' error codes and wordings, and what each means. Every row names where it was seen.

The status decides unless a row does. No such list is ever complete, so the ladder keeps each mistake cheap: a
refusal that is not ``final`` gets a few more tries. Make a row final only if the error proves itself hopeless.
"""

from collections.abc import Container
from typing import NamedTuple

from tideover.verdicts import Cause

IN_BAND = 200
"""Stands for the status of an error that came inside a 200, and names no other."""
_ANY = range(1000)
_LIMITS = (IN_BAND, 402, 403, 429)


class Meaning(NamedTuple):
    cause: Cause
    statuses: Container[int]
    """The statuses with which a wording means this. Other errors may quote the prompt, which can say anything."""
    final: bool = False
    resets: bool = False
    """It is a usage limit, which lifts at a set time."""
    deliberate: bool = False
    """It is a refusal on grounds of policy."""


class Row(NamedTuple):
    meaning: Meaning
    source: str
    codes: str = ""
    """Codes and types, in lower case and parted by spaces. ``*`` stands for any text."""
    wording: str = ""
    """A regular expression for the message and the details, in lower case."""


# Rate limits speak of too many tokens as well, so these wordings do not count with a 429.
OVERFLOW = Meaning(Cause.CONTEXT_OVERFLOW, frozenset(_ANY) - {429}, final=True)
HOPELESS = Meaning(Cause.REJECTED, _ANY, final=True)
POLICY = Meaning(Cause.REJECTED, (IN_BAND, 400, 403, 422, 451), final=True, deliberate=True)
NO_CREDIT = Meaning(Cause.OUT_OF_CREDIT, _ANY)
_NO_CREDIT_IN_4XX = Meaning(Cause.OUT_OF_CREDIT, (400, 401, *_LIMITS))
_LIMITED_AS_403 = Meaning(Cause.RATE_LIMITED, (403,))
_TOO_LONG = Meaning(Cause.CONTEXT_OVERFLOW, (IN_BAND, 400, 413, 422), final=True)
NOT_IN_PLAN = Meaning(Cause.OUT_OF_CREDIT, _LIMITS, final=True)
BAD_KEY = Meaning(Cause.UNAUTHORIZED, (IN_BAND, 400))
USAGE_LIMIT = Meaning(Cause.RATE_LIMITED, _LIMITS, resets=True)
GOOGLE_DAILY = Meaning(Cause.RATE_LIMITED, (IN_BAND, 429), resets=True)
THROTTLED = Meaning(Cause.RATE_LIMITED, (IN_BAND, 403, 429))
MODEL_FAILED = Meaning(Cause.OVERLOADED, (IN_BAND,))

_PI = "pi 1.10.0, pi-ai's utils/overflow.js and retry.js"
_CODEX = "Codex 0.177.3"
_GEMINI = "Gemini CLI, utils/googleQuotaErrors.ts"
_LITELLM = "LiteLLM, exception_mapping_utils.py"
_OPENAI = "the openai SDK 3.76.1, and OpenAI's error guide"
_ANTHROPIC = "the anthropic SDK 2.25.0, and Anthropic's error page"
_OPENROUTER = "OpenRouter's page on errors"
_BEDROCK = "botocore's model of bedrock-runtime"
_ZAI = "Z.ai's table of error codes"
_ALIBABA = "Alibaba Model Studio's error codes"
_MINIMAX = "MiniMax's error codes"
_GENERAL = "the general form of the other rows with this meaning"

OVERRIDING = (
    Row(OVERFLOW, _OPENAI, "context_length_exceeded", "maximum context length"),
    Row(OVERFLOW, _ANTHROPIC, "model_context_window_exceeded", "prompt is too long"),
    Row(OVERFLOW, _CODEX, "context_window_exceeded", "ran out of room in the model.s context window"),
    Row(OVERFLOW, "ggml-org/llama.cpp#19774", "exceed_context_size_error", "context size has been exceeded"),
    Row(OVERFLOW, "a recording of Perplexity", "too_many_prompt_tokens"),
    Row(OVERFLOW, f"{_PI}: Ollama, Z.ai", wording="prompt too long|prompt exceeds max length"),
    Row(OVERFLOW, f"{_PI}: Bedrock, xAI", wording="input is too long|maximum prompt length"),
    Row(OVERFLOW, f"{_PI}: Google, Groq", wording="exceeds the maximum number of tokens|reduce the length of the mess"),
    Row(OVERFLOW, f"{_PI}: Copilot, Kimi", wording=r"token count of \d+ exceeds the limit|exceeded model token limit"),
    Row(OVERFLOW, f"{_PI}: Alibaba, Poolside", wording="range of input length should be|maximum allowed input length"),
    Row(OVERFLOW, f"{_PI}: LiteLLM, MiniMax", wording="context.?(window|length|size).?exceed|configured context size"),
    Row(
        OVERFLOW,
        f"{_PI}: OpenAI, llama.cpp, LM Studio, Together",
        wording=r"(exceed(s|ed)?|(longer|greater) than) ([\w']+ ){0,4}context (window|size|limit|length)",
    ),
    Row(OVERFLOW, "OpenCode 1.19.5: vLLM", wording=r"context length is only \d+ tokens"),
    Row(OVERFLOW, "langchain-ai/deepagents#468 (vLLM)", wording="longer than the maximum model length"),
    Row(OVERFLOW, _LITELLM, wording=r"maximum context limit|tokens exceed the configured limit|maximum input length"),
    Row(OVERFLOW, f"{_LITELLM}: Cerebras, TGI", wording=r"current length is \d+ while limit is|`max_new_tokens` must"),
    Row(OVERFLOW, "Together's error codes", wording="token count.{0,60}less than the context length"),
    Row(OVERFLOW, "anomalyco/opencode#27519", wording="tokens in request more than max tokens"),
    Row(OVERFLOW, "GitHub Copilot's error, as its clients match it", "*max_prompt_tokens_exceeded"),
    Row(OVERFLOW, "Aider-AI/aider#2296; eslint/tsc-meetings#593 (GitHub Models)", "tokens_limit_reached"),
    Row(OVERFLOW, "earendil-works/pi#9805; NousResearch/hermes-agent#1877 (Z.ai)", "1261", "prompt exceeds max"),
    # The request alone is above a per-minute limit, so no wait makes room for it.
    Row(HOPELESS, "Aider-AI/aider#1880; elizaOS/eliza#4040 (Groq)", wording="request too large (for|on) .{0,200}limit"),
    Row(HOPELESS, _CODEX, "access_program_not_enabled unsupported_access_program"),
    Row(POLICY, f"{_OPENAI}; {_CODEX}", "content_filter *policy_violation cyber_policy bio_policy moderation_blocked"),
    Row(POLICY, f"{_CODEX}; {_ALIBABA}; {_ZAI}", "inference_hook_denied data*inspection*failed 1301"),
    Row(
        POLICY,
        f"{_GENERAL}: Anthropic, Azure, OpenAI, OpenRouter",
        wording=r"violat\w+ (of )?([\w']+ ){0,2}(usage|content|safety) polic|content (management|filtering) policy"
        r"|(input|prompt|content|request) (was|has been) flagged",
    ),
    Row(POLICY, f"{_PI}; {_CODEX}", wording=r"reason\W{1,3}(content_filter|refusal|safety|prohibited_content)\b"),
    Row(BAD_KEY, "google-gemini/gemini-cli#4690", "api_key_invalid", "api key (not valid|expired|not found)"),
    Row(NOT_IN_PLAN, _CODEX, "budget_reached usage_not_included"),
    Row(NOT_IN_PLAN, f"{_PI}: Google", wording=r"\blimit: 0\b(?!\.\d| \w)|is not available on the .{0,30} plan"),
    Row(
        GOOGLE_DAILY, _GEMINI, wording=r"quota_?(id|limit)\W{1,8}[\w-]{0,200}(perday|daily)|exhausted your daily quota"
    ),
    # Alibaba gives this throttle the code of an empty account, so it comes before those.
    Row(THROTTLED, _ALIBABA, "throttling throttling.*", "(?<!hour )(?<!week )(?<!month )allocated quota exceeded"),
    Row(NO_CREDIT, _OPENAI, "insufficient_quota credit_balance_exhausted billing_not_active billing_hard_limit_*"),
    Row(NO_CREDIT, _OPENAI, "*_spend_limit_exceeded organization_usage_limit_exceeded"),
    Row(NO_CREDIT, _ANTHROPIC, "billing_error enforced_spend_limit_reached", "credit balance is too low"),
    Row(NO_CREDIT, _ANTHROPIC, wording=r"specified (\w+ )?api usage limits"),
    Row(NO_CREDIT, _OPENROUTER, "payment_required", "insufficient credits|requires more credits"),
    Row(
        NO_CREDIT,
        f"anthropics/claude-code#9201; {_ZAI}; {_MINIMAX}",
        "1113 insufficient_balance* insufficient_funds insufficient_credit*",
        r"(insufficient|not enough|out of) (\w+ )?(balance|funds|credit)|in arrears|余额不足"
        r"|(?<!load )(balance|credits?) (\w+ ){0,2}(insufficient|exhausted|depleted|too low)",
    ),
    Row(NO_CREDIT, "anomalyco/opencode#24462 (Moonshot)", "exceeded_current_quota_error"),
    Row(NO_CREDIT, _ALIBABA, "arrearage"),
    Row(NO_CREDIT, "songquanpeng/one-api#898, #103", "insufficient_user_quota", "user quota is not enough|额度不足"),
    Row(NO_CREDIT, "WEIFENG2333/VideoCaptioner#843", "*:insufficient_quota"),
    Row(NO_CREDIT, "Bedrock's AccessDeniedException, as users quote it", wording="invalid_payment_instrument"),
    Row(NO_CREDIT, _CODEX, wording=r"quota exceeded\. check your plan"),
    Row(NO_CREDIT, "continuedev/continue#10373 (xAI)", wording="used all available credits|spend(ing)? (limit|cap)"),
    Row(NO_CREDIT, "BerriAI/litellm#14144", "budget_exceeded", "budget has been exceeded|exceeded ?budget|over budget"),
    Row(NO_CREDIT, f"{_PI}: ChatGPT Business", "subscription_sharing_workplace_*", "out of budget"),
    Row(USAGE_LIMIT, _CODEX, "usage_limit_reached", r"hit your ([\w']+ ){0,3}limit"),
    Row(USAGE_LIMIT, f"{_PI}: ChatGPT, OpenCode, Z.ai", "subscription_sharing_usage_* *usagelimiterror 1308"),
    Row(USAGE_LIMIT, _GEMINI, "quota_exhausted", "exhausted your capacity"),
    Row(USAGE_LIMIT, "MiniMax-AI/MiniMax-M2.7#36; continuedev/continue#11444 (Ollama)", wording="usage limit|使用上限"),
    Row(USAGE_LIMIT, "continuedev/continue#10920 (Groq); cline/cline#5301 (OpenRouter)", wording="per.day"),
    Row(
        USAGE_LIMIT, f"{_PI}; {_ALIBABA}", wording=r"(hour|daily|week|month|today's)\w* (\w+ ){0,3}(limit|quota|allow)"
    ),
    # Google words a per-minute limit as OpenAI words an empty account, so it comes before that.
    Row(THROTTLED, _GEMINI, "resource_exhausted", r"per.?minute|ai\.google\.dev"),
    Row(NO_CREDIT, "a recording of OpenAI", wording="exceeded your current quota"),
    Row(THROTTLED, _BEDROCK, "throttlingexception servicequotaexceededexception"),
    Row(MODEL_FAILED, _BEDROCK, "modelerrorexception modelstreamerrorexception modelnotreadyexception"),
    # These are wide, so that they fit providers not seen yet. They come last, and hold with fewer statuses.
    Row(_LIMITED_AS_403, _GENERAL, wording="rate.?limit(ed| exceeded| reached)|too many requests"),
    Row(
        _NO_CREDIT_IN_4XX,
        _GENERAL,
        "insufficient*balance* no_credit* out_of_credit* credits*error *overdue*",
        r"\b(no|any|(used up|depleted|exceeded|exhausted) your) (\w+ ){0,2}credits\b|credits (\w+ )?run out"
        r"|\bbalance is (not enough|zero|empty|negative|0\b(?!\.0*[1-9]))|(recharge|top up) your (account|balance)"
        r"|(credit|billing) (hard )?limit (\w+ ){0,2}(exceeded|reached)|insufficient quota|payment required"
        r"|non-?payment|欠费|额度已用[尽完]",
    ),
    Row(
        _TOO_LONG,
        _GENERAL,
        "prompt_too_l* input_too_l* context_too_l* *context_length_exceed* context_overflow",
        r"\b(prompt|input|context|conversation)( tokens?| length| \([\w ,]+\)| is){0,3} too (long|large)"
        r"|too many (input|prompt) tokens(?!,? (per|please))|context limit (\w+ )?exceed|max_(seq_len|prompt_tokens)"
        r"|\b(prompt|input)\b.{0,60}(exceed|must have less).{0,40}\d tokens(?! ?(per|/))|context length of only"
        r"|tokens in the (prompt|input).{0,20}exceed|(prompt|输入).{0,10}(超长|长度超)",
    ),
)
"""What these say holds whatever the status. The first row that matches decides."""

_LIMITED = Meaning(Cause.RATE_LIMITED, (IN_BAND,))
_FAILED = Meaning(Cause.OVERLOADED, (IN_BAND,))
_DENIED = Meaning(Cause.UNAUTHORIZED, (IN_BAND,))
_INVALID = Meaning(Cause.REJECTED, (IN_BAND,), final=True)
REFUSED = Meaning(Cause.REJECTED, (IN_BAND,))

WITHOUT_STATUS = (
    Row(_LIMITED, f"{_OPENAI}; {_ANTHROPIC}", "rate_limit* slow_down too_many_requests", "rate.?limit|too many req"),
    Row(_LIMITED, f"{_LITELLM}: Mistral", "throttling_error", "service tier capacity exceeded"),
    Row(_FAILED, _ANTHROPIC, "overloaded_error api_error timeout_error", "overloaded"),
    Row(_FAILED, _OPENAI, "server_error server_is_overloaded service_unavailable_error vector_store_timeout"),
    Row(_FAILED, _OPENROUTER, "provider_overloaded provider_unavailable timeout server unmapped"),
    Row(_FAILED, _BEDROCK, "internalserverexception serviceunavailableexception modeltimeoutexception"),
    Row(_FAILED, "Google's status codes", "unavailable internal deadline_exceeded"),
    Row(_FAILED, "cloudflare/ai#436", wording="failed to get (a )?response from"),
    Row(_FAILED, _GENERAL, "*timeout* *overload* *unavailable* *upstream* *gateway* internal_* *server_error"),
    Row(_FAILED, _PI, "server_busy", "(at|over) capacity|high demand|currently busy|unavailable"),
    Row(_DENIED, f"{_OPENAI}; {_ANTHROPIC}", "authentication* invalid_api_key permission_*", "(invalid|incorrect) api"),
    Row(_DENIED, f"{_BEDROCK}; Google's status codes", "accessdeniedexception unauthenticated"),
    Row(_DENIED, f"{_ZAI}; {_MINIMAX}", wording="authentication (failed|token)|not authorized|login fail"),
    Row(_INVALID, f"{_OPENAI}; {_ANTHROPIC}", "invalid_request* invalid_prompt *_too_large *policy*"),
    Row(_INVALID, _OPENAI, "invalid_image* invalid_base64_image image_* *_image_file data_residency_mismatch"),
    Row(_INVALID, f"{_BEDROCK}; Google's status codes", "validationexception invalid_argument failed_precondition"),
    Row(_INVALID, f"{_ALIBABA}; {_ZAI}", "invalid_parameter* invalidparameter 1210 1214"),
    Row(REFUSED, _OPENAI, "*invalid* *image* *unsupported* *not_found* *notfound*"),
)
"""For an error inside a 200, where no status tells. Its most specific code decides, and then its wording."""

BY_STATUS = {
    401: Cause.UNAUTHORIZED,
    402: Cause.OUT_OF_CREDIT,
    403: Cause.UNAUTHORIZED,
    408: Cause.STALLED,
    409: Cause.OVERLOADED,
    429: Cause.RATE_LIMITED,
    498: Cause.OVERLOADED,  # Groq's flex tier is full
    499: Cause.DISCONNECTED,  # had the cancel been ours, we would not be reading the answer
    525: Cause.REJECTED,  # Cloudflare's TLS to the origin
    526: Cause.REJECTED,
}
"""Any other 5xx is ``overloaded``, and any other 4xx ``rejected``."""

_CUT = Meaning(Cause.TRUNCATED, (IN_BAND,))
_LOST = Meaning(Cause.DISCONNECTED, (IN_BAND,))
_HUNG = Meaning(Cause.STALLED, (IN_BAND,))
_CLAUDE = "Claude Code 2.1.358"

PRINTED = (
    Row(_HUNG, f"{_CODEX}; {_CLAUDE}; {_PI}", wording="timed? ?out|etimedout|stream stalled"),
    Row(_CUT, f"{_CODEX}; {_PI}", wording="stream (closed|ended) (before|without|unexpectedly)|ended without"),
    Row(_CUT, f"{_CLAUDE}; Gemini CLI 0.72.0", wording="may be incomplete|incomplete json|empty or malformed resp"),
    Row(_LOST, f"{_CODEX}; {_CLAUDE}", wording="stream disconnected|error sending request|(unable to|cannot) connect"),
    Row(_LOST, f"{_CLAUDE}; {_PI}", wording=r"connection ([\w']+ ){0,4}(lost|reset|closed|refused|error|failed)"),
    Row(_LOST, _PI, wording=r"econn(reset|refused|aborted)|epipe|enotfound|eai_again|fetch failed|network.?error"),
    Row(_LOST, _PI, wording=r"socket hang up|other side closed|premature close|\bterminated\W*$"),
    Row(_FAILED, f"{_CODEX}; {_PI}", wording="(server|internal).?error|error while processing|error occurred while"),
    Row(_DENIED, f"{_CLAUDE}; {_CODEX}", wording="/login|login expired|not logged in|(sign|log) in again|unauthorized"),
)
"""How agents word the failures that they meet themselves, on a route that the proxy does not see."""
