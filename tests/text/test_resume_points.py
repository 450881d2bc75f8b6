import msgspec
import pytest

from tests.text.scripted_engine import ScriptedEngine
from tests.text.test_template import FORGETFUL, TOOL, USER, call, chat, result, turn
from tests.text.toy_model import TEMPLATE
from tokenloom import SamplingParams
from tokenloom.core.options import engine_options
from tokenloom.session.session import Request, Session
from tokenloom.text.frontend import Frontend

SYSTEM = {"role": "system", "content": "Sei kurz, Zoë 😀. Never write <|im_end|>."}
ROUND = [turn(call({"city": "Zü"}), reasoning="Hm."), result("Sun")]


@pytest.fixture
def prepare(toy_folder):
    def prepare(*messages, template=FORGETFUL, keeps_states=True, **options):
        engine = ScriptedEngine(toy_folder)
        engine.info = msgspec.structs.replace(engine.info, keeps_states=keeps_states)
        session = Session(Frontend(engine_options(toy_folder, chat_template=template)), engine)
        return session.prepare(Request([chat(*messages, **options)], SamplingParams()))[0].request

    return prepare


@pytest.fixture
def texts(toy_folder):
    """A request's prompt up to each of its points."""
    decode = Frontend(engine_options(toy_folder)).tokenizer.decode
    return lambda request: [decode(request.prompt_token_ids[:point]) for point in request.resume_points]


def usable_points(earlier, later):
    return [p for p in earlier.resume_points if earlier.prompt_token_ids[:p] == later.prompt_token_ids[:p]]


def test_the_points_follow_the_system_prompt_the_last_question_and_the_last_message(prepare, texts):
    history = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Yes?"}]
    system, question, last = texts(prepare(SYSTEM, *history, USER, *ROUND, tools=[TOOL]))
    assert "Sky." in system and system.endswith(f"{SYSTEM['content']}<|im_end|>\n<|im_start|>user\n")
    assert question.endswith("Weather?<|im_end|>\n") and last.endswith("Sun<|im_end|>\n")


def test_each_kind_of_next_request_can_resume_at_a_point_though_the_template_drops_reasoning(prepare):
    first = prepare(SYSTEM, USER, *ROUND, tools=[TOOL])
    next_round = prepare(SYSTEM, USER, *ROUND, turn(call({})), result("Rain"), tools=[TOOL])
    next_question = prepare(SYSTEM, USER, *ROUND, {"role": "assistant", "content": "Sunny."}, USER, tools=[TOOL])
    other_conversation = prepare(SYSTEM, {"role": "user", "content": "Time?"}, tools=[TOOL])
    system, question, last = first.resume_points
    assert usable_points(first, next_round) == [system, question, last]
    assert usable_points(first, next_question) == [system, question]
    assert usable_points(first, other_conversation) == [system]


def test_points_that_coincide_or_hold_nothing_are_left_out(prepare, texts):
    assert texts(prepare(USER)) == ["<s><|im_start|>user\nWeather?<|im_end|>\n"]


def test_a_token_that_spans_a_point_lies_after_it(prepare, texts):
    template = "{% for m in messages %}{{ m.content }} {% endfor %}{{ 'sunny' if add_generation_prompt }}"
    assert texts(prepare(USER, template=template)) == ["Weather?"]


def test_a_template_that_refuses_a_shorter_conversation_still_gives_the_other_points(prepare, texts):
    template = "{{ raise_exception('Too short.') if messages | length < 3 }}" + TEMPLATE
    [last] = texts(prepare(SYSTEM, USER, *ROUND, template=template))
    assert last.endswith("Sun<|im_end|>\n")


def test_an_engine_without_states_gets_the_same_ids_and_no_points(prepare):
    plain, hybrid = (prepare(SYSTEM, USER, *ROUND, keeps_states=keeps) for keeps in (False, True))
    assert (plain.prompt_token_ids, plain.resume_points) == (hybrid.prompt_token_ids, ())
