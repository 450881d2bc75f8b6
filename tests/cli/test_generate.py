# ruff: noqa: F401, F811  (fixtures are imported)
import errno
import fcntl
import json
import logging
import os
import random
import sys

import pytest

from tests.text.conftest import engine, toy_folder
from tokenloom import TokenloomError
from tokenloom.cli.batch_input import read_records
from tokenloom.cli.main import app, main

HELLO = [{"role": "user", "content": "Hé\u2028llo"}]
RECORDS = [
    {"prompt": "a", "max_tokens": 3},
    {"id": "chat", "messages": HELLO},
    {"prompt_token_ids": [5, 6], "n": 2},
    {"custom_id": "o", "method": "POST", "url": "/v1/chat/completions", "body": {"model": "gpt", "messages": HELLO}},
    {"custom_id": "r", "method": "POST", "url": "/v1/responses", "body": {"input": "Hi"}},
]
LINES = [json.dumps(record, ensure_ascii=False) for record in RECORDS]


@pytest.fixture
def generate(engine, toy_folder):
    return lambda *flags: app(["generate", str(toy_folder), *map(str, flags)], standalone_mode=False)


@pytest.fixture
def batch(generate, tmp_path):
    def run(content=None, *flags):
        run.source.write_bytes(content or "\n".join(LINES).encode())
        return generate("--input", run.source, "--output", run.target, "--max-tokens", 2, *flags)

    run.source, run.target = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    run.results = lambda: [json.loads(line) for line in run.target.read_bytes().splitlines()]
    return run


def check_results(results):
    prompt, chat, ids, openai_chat, openai_response = results
    assert [(r["version"], r["id"], r["text"]) for r in (prompt, chat, ids)] == [
        (1, 1, " sunny" * 3),
        (1, "chat", " sunny" * 2),
        (1, 3, " sunny" * 2),
    ]
    assert len(ids["response"]["choices"]) == 2
    assert (openai_chat["custom_id"], openai_chat["response"]["status_code"], openai_chat["error"]) == ("o", 200, None)
    assert openai_chat["response"]["body"]["choices"][0]["message"]["content"] == " sunny" * 2
    assert openai_response["response"]["body"]["output"][0]["content"][0]["text"] == " sunny" * 2


def test_a_prompt_is_continued_on_stdout(generate, engine, capsys):
    engine.will_say("[red]a END b")
    generate("--prompt", "Hello", "--stop", "END", "--temperature", 0.5)
    assert capsys.readouterr().out == "[red]a \n"
    assert (engine.prompt(), engine.requests[0].sampling.temperature) == ("<s>Hello", 0.5)


@pytest.mark.parametrize(
    "content",
    [
        "\n".join(LINES).encode(),
        ("\r\n\r\n".join(LINES) + "\r\n  \r\n").encode("utf-8-sig"),
        "\r".join(LINES).encode("utf-16"),
        b"".join((line + "\n").encode("utf-8-sig") for line in LINES),
        "\n".join(json.dumps(record, indent=2) for record in RECORDS).encode(),
        json.dumps(RECORDS, indent=2).encode(),
        ("[ " + "\n  , ".join(LINES) + " ]").encode(),
        "\n".join(LINES).replace('"max_tokens": 3', '"max_tokens": 3.0').replace('"n": 2', '"n": "2"').encode(),
    ],
    ids=[
        "plain",
        "BOM, CRLF, blanks",
        "UTF-16, CR",
        "joined",
        "indented",
        "array",
        "leading commas",
        "exported numbers",
    ],
)
def test_a_batch_file_is_read_however_it_was_saved(batch, engine, content):
    assert batch(content) == 0
    check_results(batch.results())
    assert HELLO[0]["content"] in engine.prompt(1)


def test_without_an_output_file_results_go_to_stdout_in_order(generate, tmp_path, capsys):
    (tmp_path / "in").write_text("\n".join(LINES), encoding="utf-8")
    generate("--input", tmp_path / "in", "--max-tokens", 2)
    out, err = capsys.readouterr()
    check_results(map(json.loads, out.splitlines()))
    assert "5/5" in err


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        (b'{"prompt": "a"', "not valid JSON"),
        (b'"a"', "JSON object"),
        (b'{"text": "a"}', '"prompt"'),
        (b'{"prompt": "a", "max_tokens": 3.5}', "max_tokens"),
        (b'{"id": 1, "prompt": "a"}', "already used on line 1"),
        (b'{"url": "/v1/moderations", "body": {}}', "/v1/moderations"),
        (b'{"prompt": "\xe9"}', "UTF-8"),
    ],
)
def test_a_malformed_record_is_named_by_its_line_before_anything_runs(batch, engine, bad, cause):
    with pytest.raises(TokenloomError, match=f"in.jsonl, line 3: .*{cause}"):
        batch(b'{"prompt": "a"}\r\n\r\n' + bad + b'\r\n{"prompt": "b"}')
    assert engine.requests == [] and not batch.target.exists()


def test_a_record_that_the_model_cannot_take_fails_alone_and_runs_once_it_is_mended(batch, engine, capsys):
    assert batch(b'{"prompt": "a"}\n{"prompt": "%s"}' % (b"." * 5000)) == 1
    assert "line 2: This model's maximum context length" in capsys.readouterr().err
    first, failed = batch.results()
    assert (first["error"], failed["error"]["code"]) == (None, "context_length_exceeded")
    assert batch(b'{"prompt": "a"}\n{"prompt": "."}') == 0
    assert [result["error"] for result in batch.results()] == [None, None]
    assert (batch.results()[0], len(engine.requests)) == (first, 2)


def test_a_run_cut_off_at_any_byte_resumes_without_losing_or_repeating_a_result(batch, engine):
    batch()
    lines, rng = batch.target.read_bytes().splitlines(keepends=True), random.Random(0)
    for attempt in range(12):
        rng.shuffle(lines)  # results are written as they end
        cut = [0, 3, len(lines[0]) - 1, len(lines[0])][attempt] if attempt < 4 else rng.randrange(sum(map(len, lines)))
        written = b"".join(lines)[:cut]
        batch.target.write_bytes(written)
        engine.reset()
        assert batch() == 0
        check_results(batch.results())
        whole = [line for line in lines if line.rstrip() in written]
        assert set(whole) <= set(batch.target.read_bytes().splitlines(keepends=True))
        assert len({request.id.partition("/")[0] for request in engine.requests}) == len(lines) - len(whole)


def test_results_are_on_disk_when_the_engine_dies(batch, engine, monkeypatch):
    poll = engine.poll

    def dying_poll():
        engine.death = "Rank 0 died." if len(engine.running) == 1 else None
        return poll()

    with monkeypatch.context() as patch, pytest.raises(TokenloomError, match="died"):
        patch.setattr(engine, "poll", dying_poll)
        batch()
    assert len(batch.results()) == 4


def test_an_output_file_that_holds_something_else_is_left_alone(batch, generate):
    batch()
    for content, flags in [(batch.target.read_bytes(), ["--temperature", 0]), (b"My notes", [])]:
        batch.target.write_bytes(content)
        with pytest.raises(TokenloomError, match="line 1: this is not a result for this input"):
            batch(None, *flags)
        assert batch.target.read_bytes() == content
    with pytest.raises(TokenloomError, match="same file"):
        generate("--input", batch.source, "--output", batch.source)


def test_two_runs_cannot_write_one_file(batch):
    with batch.target.open("w") as other, pytest.raises(TokenloomError, match="Another run"):
        fcntl.flock(other, fcntl.LOCK_EX)
        batch()


@pytest.mark.parametrize(
    ("old", "new", "line"),
    [('"max_tokens": 3', '"max_tokens": 3,', 4), ('"n": 2', '"n" 2', 20), ("}\n]", "},\n]", 43)],
    ids=["a comma inside a record", "no colon", "a comma after the last record"],
)
def test_one_slip_in_an_indented_array_is_one_error_on_its_line(batch, old, new, line):
    text = json.dumps(RECORDS, indent=2).replace(old, new)
    assert new.partition("\n")[0] in text.split("\n")[line - 1]
    with pytest.raises(TokenloomError) as raised:
        batch(text.encode())
    assert f"line {line}: This is not valid JSON" in str(raised.value) and "\n" not in str(raised.value)


@pytest.mark.parametrize(
    "write", [str, lambda record: json.dumps(record)[:-1], lambda r: json.dumps(r, indent=1) + "}"]
)
def test_refusing_a_file_takes_work_in_proportion_to_its_size(batch, monkeypatch, write):
    """The parser's errors count the lines of all the text that it was given."""
    counted, describe = [], json.JSONDecodeError.__init__

    def counting(error, message, text, position):
        counted.append(position)
        describe(error, message, text, position)

    monkeypatch.setattr(json.JSONDecodeError, "__init__", counting)
    content = "\n".join(write({"prompt": "x" * 100}) for _ in range(1000)).encode()
    with pytest.raises(TokenloomError, match="990 more bad records"):
        batch(content)
    assert len(counted) >= 1000 and sum(counted) < 5 * len(content)


def test_a_field_that_nothing_reads_gets_one_warning(batch, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("tokenloom"), "propagate", True)
    slips = [{"prompt": "a", "temprature": 0}] * 3 + [{"messages": [HELLO[0] | {"contnet": "x"}], "model": "any"}]
    assert batch("\n".join(map(json.dumps, [*RECORDS, *slips, RECORDS[3] | {"custom_id": 0, "n": 2}])).encode()) == 0
    assert [message.partition(", ")[2] for message in caplog.messages] == [
        "line 6: nothing reads the field temprature. 3 records have it.",
        "line 9: nothing reads the field messages[].contnet.",
        "line 10: nothing reads the field n.",
    ]


def test_a_datasets_own_columns_are_warned_of_though_an_api_has_such_fields(batch, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("tokenloom"), "propagate", True)
    columns = {"instructions": "a", "reasoning": ["b"], "system": "c", "thinking": "d"}
    assert batch(json.dumps({"messages": HELLO} | columns).encode()) == 0
    assert [message.rpartition(" ")[2] for message in caplog.messages] == [f"{name}." for name in columns]


def test_records_keep_the_fingerprints_of_the_first_release_however_they_are_now_read(tmp_path):
    turns = [{"role": "user", "content": "a"}]
    released = {
        "266618781480a45b992f4318": {"messages": turns, "system": "b"},
        "764f895f7026ef3340369c88": {"prompt": "a", "max_completion_tokens": 1},
        "e302fc85534cfb8b551ee06d": {"prompt_token_ids": [5, 6.0]},
        "ffed84fa6179313d4a6100cc": {
            "url": "/v1/messages",
            "body": {"messages": turns, "max_tokens": 9, "stop": ["."]},
        },
    }
    (path := tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, released.values())))
    assert [record.fingerprint for record in read_records(path, "model", {"stop": [";"]})] == list(released)


def test_a_records_fields_work_or_are_refused_as_over_http_and_its_result_is_one_line(batch, engine):
    engine.will_say("a\u2028b\x85")
    works = {"prompt": [5, 6, 7], "truncate_prompt_tokens": 2, "prompt_logprobs": 0, "max_tokens": 20}
    assert batch(f"{json.dumps(works)}\n{json.dumps(works | {'use_beam_search': True})}".encode()) == 1
    answered, refused = map(json.loads, batch.target.read_text(encoding="utf-8").splitlines())
    assert (answered["text"], len(answered["response"]["choices"][0]["prompt_logprobs"])) == ("a\u2028b\x85", 2)
    assert "use_beam_search" in refused["error"]["message"]


def test_token_ids_that_a_table_turned_into_text_are_never_run_as_text(batch, engine):
    with pytest.raises(TokenloomError, match="line 1: prompt_token_ids is not valid"):
        batch(b'{"prompt_token_ids": "[5, 6]"}')
    batch(b'{"prompt_token_ids": ["5", 6.0]}')
    assert [request.prompt_token_ids for request in engine.requests] == [[5, 6]]


def test_a_default_does_not_hide_that_a_record_has_another_dialects_name_for_its_field(batch):
    records = [
        {"prompt": "a", "max_completion_tokens": 1},
        {"url": "/v1/responses", "body": {"input": "a", "max_tokens": 1}},
    ]
    assert batch("\n".join(map(json.dumps, records)).encode()) == 1
    assert ["this API calls it" in result["error"]["message"] for result in batch.results()] == [True, True]


def test_a_records_own_stop_replaces_the_flags_under_either_name(batch, engine):
    engine.will_say(*["a;b.c"] * 2)
    bodies = [{"messages": HELLO, "max_tokens": 9, name: ["."]} for name in ("stop", "stop_sequences")]
    batch("\n".join(json.dumps({"url": "/v1/messages", "body": body}) for body in bodies).encode(), "--stop", ";")
    assert [result["response"]["body"]["content"][0]["text"] for result in batch.results()] == ["a;b"] * 2


def test_control_characters_in_a_record_are_spelled_out_in_its_error(batch):
    with pytest.raises(TokenloomError) as raised:
        batch(b'{"id": "a\\u001b[2J\\nb", "prompt": "x"}\n' * 2)
    assert "The id a\\x1b[2J\\nb is already used" in str(raised.value)


def test_no_room_for_the_ordered_copy_leaves_the_results_and_no_litter(batch, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(TokenloomError, match="No space"):
        batch()
    assert set(batch.target.parent.iterdir()) == {batch.source, batch.target} and len(batch.results()) == 5


def test_a_full_stdout_is_one_line(engine, toy_folder, tmp_path, monkeypatch, capsys):
    (tmp_path / "in").write_text(LINES[0])
    monkeypatch.setattr(sys, "argv", ["tokenloom", "generate", str(toy_folder), "--input", str(tmp_path / "in")])
    monkeypatch.setattr("tokenloom.cli.main.log_to_stderr", lambda: None)
    with open("/dev/full", "w") as full, monkeypatch.context() as patch, pytest.raises(SystemExit, match="1"):  # noqa: PTH123
        patch.setattr(sys, "stdout", full)
        main()
    assert capsys.readouterr().err.endswith("error: The output cannot be written: No space left on device.\n")
