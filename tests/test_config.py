import math
from pathlib import Path

import pytest

from tideover import config
from tideover.budgets import format_duration, parse_duration
from tideover.errors import TideoverError

SAMPLE = """model = "lab/some/Model"
[providers.lab]
base_url = "http://127.0.0.1:9000/v1"
wire = "openai-responses"
[budgets]
lease = "1h30m"
"""


def load(tmp_path, data):
    (file := tmp_path / "config.toml").write_bytes(data if isinstance(data, bytes) else data.encode())
    return config.load(file)


@pytest.mark.parametrize(
    ("text", "seconds"),
    [("250ms", 0.25), ("90s", 90), ("1.5h", 5400), ("1H30M", 5400), (" 1h 30 m ", 5400), ("7d", 604800)],
)
def test_durations(text, seconds):
    assert parse_duration(text, "x") == parse_duration(format_duration(seconds), "x") == seconds


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("45", "needs a unit"),
        (45, "needs a unit"),
        ("0s", "out of range"),
        ("169h", "7 days"),
        ("-1s", "not a duration"),
        ("1,5h", "not a duration"),
    ],
)
def test_what_is_no_duration(text, words):
    with pytest.raises(TideoverError, match=words):
        parse_duration(text, "x")


@pytest.mark.parametrize(
    "form",
    [
        SAMPLE.replace("\n", "\r\n"),
        "\ufeff" + SAMPLE,
        SAMPLE.replace('= "', '=   " ').replace('"\n', ' "  \n'),
        SAMPLE.replace("openai-responses", "OpenAI-Responses").replace("1h30m", "1H30M").replace("lab", "Lab"),
    ],
    ids=["crlf", "bom", "spaces", "case"],
)
def test_a_file_reads_the_same_as_people_save_it(tmp_path, form):
    assert load(tmp_path, form) == load(tmp_path, SAMPLE)


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (SAMPLE.replace("lease", "leese"), "unknown key 'budgets.leese'; did you mean 'lease'?"),
        (SAMPLE.replace("base_url", "BASE_URL"), "did you mean 'base_url'?"),
        (SAMPLE.replace("[budgets]", "[Budget]"), "did you mean 'budgets'?"),
        (SAMPLE.replace("openai-responses", "responses"), "did you mean 'openai-responses'?"),
        (SAMPLE.replace('"lab/', '"labs/'), "unknown provider 'labs'; did you mean 'lab'?"),
        (SAMPLE.replace("http://", "htp://"), "is not a URL"),
        (SAMPLE.replace("127.0.0.1", "api..example.com"), "is not a URL"),
        (SAMPLE.replace("9000", "90a0"), "is not a URL"),
        (SAMPLE.replace('"1h30m"', "90"), "budgets.lease: 90 needs a unit"),
        (SAMPLE + "hedge_after = false", 'or write "off"'),
        (SAMPLE + 'keepalive = "off"', "budgets.keepalive: 'off' is not a duration"),
        ("on_end = 1\n" + SAMPLE, "on_end: Expected `str | null`"),
        (SAMPLE + "ladder = []", "budgets.ladder must be a list"),
        (SAMPLE + 'max_discards = "9"', "budgets.max_discards: Expected `int`"),
        (SAMPLE + "[providers.x]", "providers.x: Object missing required field `base_url`"),
        (SAMPLE + '[providers.openai]\napi_key_env = "sk-a-key"', "must name an environment variable"),
        (SAMPLE + '[providers.openai]\nheaders = { a = "b\\r\\nc: d" }', "cannot be sent as a header"),
        (SAMPLE + "[providers.lab.models.m]\nprice = { input = 1, ouput = 2 }", "did you mean 'output'?"),
        (SAMPLE + "[providers.lab.models.gpt-4.1]\ncontext_window = 1", "in quotes"),
        (SAMPLE.replace("model = ", "model =\xa0"), "a no-break space"),
        (SAMPLE + "lease", "not valid TOML"),
        (SAMPLE.encode("utf-16"), "save it as UTF-8"),
    ],
)
def test_a_wrong_file_gets_a_message_that_names_the_cause(tmp_path, data, words):
    with pytest.raises(TideoverError) as raised:
        load(tmp_path, data)
    assert words in str(raised.value)
    assert "config.toml" in str(raised.value)
    assert "sk-a-key" not in str(raised.value)


def test_a_file_in_the_working_directory_is_never_read_unasked(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("config.toml", "tideover.toml"):
        (tmp_path / name).write_text(SAMPLE)
    assert sorted(config.load().providers) == ["anthropic", "google", "ollama", "openai", "openrouter"]


def test_hedging_can_be_timed_or_turned_off_for_all_or_for_one_provider(tmp_path):
    loaded = load(tmp_path, SAMPLE + 'hedge_after = " Off"\n[providers.openai]\nhedge_after = "90s"')
    assert loaded.budgets.hedge_after == math.inf
    assert (loaded.provider("openai").hedge_after, loaded.provider("lab").hedge_after) == (90, None)
    assert load(tmp_path, '[providers.openai]\nhedge_after = "off"').provider("openai").hedge_after == math.inf


def test_on_end_is_a_command_or_nothing(tmp_path):
    assert load(tmp_path, 'on_end = "notify-send done"').on_end == "notify-send done"
    assert load(tmp_path, 'on_end = " "').on_end is None


@pytest.mark.parametrize(
    ("setting", "url"),
    [
        ("", "http://127.0.0.1:11434/v1"),
        ("gpu-box", "http://gpu-box:11434/v1"),
        ('"gpu-box:8080" ', "http://gpu-box:8080/v1"),
        (":8080", "http://127.0.0.1:8080/v1"),
        ("0.0.0.0", "http://127.0.0.1:11434/v1"),
        ("::", "http://[::1]:11434/v1"),
        ("[::1]:8080", "http://[::1]:8080/v1"),
        ("https://models.test/ollama/", "https://models.test/ollama/v1"),
        ("http://models.test:11434/v1", "http://models.test:11434/v1"),
    ],
)
def test_ollama_is_where_its_own_variable_says(monkeypatch, setting, url):
    monkeypatch.setenv("OLLAMA_HOST", setting)
    assert config.parse({}).provider("ollama").base_url == url
    chosen = config.parse({"providers": {"ollama": {"base_url": "http://chosen.test/v1"}}})
    assert chosen.provider("ollama").base_url == "http://chosen.test/v1"


def test_a_wrong_ollama_host_stops_only_those_who_use_ollama(monkeypatch):
    monkeypatch.setenv("OLLAMA_HOST", "gpu-box:port")
    loaded = config.parse({})
    with pytest.raises(TideoverError, match=r"OLLAMA_HOST.*is not a URL"):
        loaded.require_key("ollama")


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ('agent = ["claude", "codex"]', "agent must be one name"),
        ('agent = " "', "agent must be one name"),
        ('fallback_agents = "codex"', r'write it like fallback_agents = \["codex"\]'),
        ('allow_write = [""]', "allow_write must be a list with no empty entry"),
        ('allow_write = ["data"]', "begin it with / or ~"),
    ],
)
def test_a_wrong_default_for_runs_names_its_fix(tmp_path, line, words):
    with pytest.raises(TideoverError, match=words):
        load(tmp_path, line)


def test_defaults_for_runs_are_tidied(tmp_path):
    found = load(tmp_path, 'agent = " Claude"\nfallback_agents = ["Codex "]\nallow_write = ["~/My Data "]')
    assert (found.agent, found.fallback_agents, found.allow_write) == ("claude", ["codex"], ["~/My Data"])


def test_worktrees_lie_in_the_state_folder_unless_macos_put_a_space_in_its_path(monkeypatch):
    state = Path("/Users/a/Library/Application Support/tideover")
    monkeypatch.setattr(config, "home", lambda: state)
    monkeypatch.setenv("HOME", "/Users/a")
    monkeypatch.setattr("sys.platform", "darwin")
    assert config.worktrees() == state / "worktrees"  # TIDEOVER_HOME is set
    monkeypatch.delenv("TIDEOVER_HOME")
    assert config.worktrees() == Path("/Users/a/.local/state/tideover/worktrees")
    monkeypatch.setattr("sys.platform", "linux")
    assert config.worktrees() == state / "worktrees"
