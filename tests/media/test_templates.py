"""Pictures keep their places, whatever a chat template takes."""

import msgspec
import pytest

from tests.media.samples import PLACEHOLDER, SMALL, TALL, WIDE, abridged, chat_part, text_part, write_seeing_toy
from tests.text.scripted_engine import ScriptedEngine
from tokenloom.core.options import engine_options
from tokenloom.session.session import Session
from tokenloom.text.conversation import Chat
from tokenloom.text.frontend import Frontend
from tokenloom.text.messages import ChatMessage, convert, read_message


def template(content):
    turn = "<|im_start|>{{ m.role }}:{{ (m.tool_calls or []) | map(attribute='function.arguments.x') | join }}"
    return f"{{% for m in messages %}}{turn}{content}<|im_end|>{{% endfor %}}".replace("PICTURE", PLACEHOLDER)


_PARTS = "{% for p in m.content %}{% if p.type == 'image' %}(PICTURE){% else %}{{ p.text }}{% endif %}{% endfor %}"
_TEXTS = "{% for p in m.content if p.type == 'text' %}{{ p.text }}{% endfor %}"
_EITHER = "{% if m.content is string %}{{ m.content }}{% else %}PARTS{% endif %}"
TEMPLATES = {
    "parts": template(_EITHER.replace("PARTS", _PARTS)),
    "only parts": template(_PARTS),
    "prints a list": template("{{ m.content }}"),
    "only strings": template("{{ '' + m.content }}"),
    "drops pictures": template(_EITHER.replace("PARTS", _TEXTS)),
    "only the user's": template(
        _EITHER.replace("PARTS", "{% if m.role != 'user' %}{{ raise_exception('No') }}{% endif %}" + _PARTS)
    ),
    "pictures last": template(
        _EITHER.replace("PARTS", _TEXTS + "{% for p in m.content if p.type == 'image' %}(PICTURE){% endfor %}")
    ),
    "alternates": template(
        "{% if m.role != loop.cycle('user', 'assistant') %}{{ raise_exception('No') }}{% endif %}"
        + _EITHER.replace("PARTS", _PARTS)
    ),
}


@pytest.fixture(scope="module")
def sessions(tmp_path_factory):
    folder = write_seeing_toy(tmp_path_factory.mktemp("templates"))
    engine = ScriptedEngine(folder)
    engine.info = msgspec.structs.replace(engine.info, keeps_states=True)
    return {
        name: Session(Frontend(engine_options(folder, chat_template=source)), engine)
        for name, source in TEMPLATES.items()
    }


def encode(session, *messages):
    encoded = session.encode(Chat(messages=[read_message(convert(message, ChatMessage)) for message in messages]))
    return encoded, abridged(session.frontend.tokenizer.decode(encoded.token_ids))


def user(*parts):
    return {"role": "user", "content": [text_part(p) if isinstance(p, str) else chat_part(p) for p in parts]}


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        *[(name, "a([4])([6])b\nc") for name in ("parts", "only parts", "only the user's", "alternates")],
        *[(name, "a[4][6]b\nc") for name in ("prints a list", "only strings", "drops pictures")],
        ("pictures last", "a\nb\nc([4])([6])"),
    ],
)
def test_a_template_writes_the_pictures_if_it_can(sessions, name, expected):
    assert encode(sessions[name], user("a", SMALL, WIDE, "b", "c"))[1] == f"<|im_start|>user:{expected}<|im_end|>"


@pytest.mark.parametrize("name", TEMPLATES)
def test_pictures_of_every_role_follow_their_messages_when_those_are_moved_or_joined(sessions, name):
    calls = [{"id": id_, "function": {"name": "look", "arguments": {"x": id_}}} for id_ in "xy"]
    encoded, text = encode(
        sessions[name],
        user(SMALL) | {"role": "system"},
        user("Look.", WIDE),
        user("Seen.", TALL) | {"role": "assistant", "tool_calls": calls},
        user("second", SMALL) | {"role": "tool", "tool_call_id": "y"},
        user("first", WIDE) | {"role": "tool", "tool_call_id": "x"},
        user(TALL) | {"role": "system"},
    )
    assert [picture.data for picture in encoded.pictures] == [SMALL, WIDE, TALL, WIDE, SMALL, TALL]
    assert text.index("first") < text.rindex("[6]") and text.index("first") < text.index("second") < text.rindex("[4]")


@pytest.mark.parametrize("name", TEMPLATES)
@pytest.mark.parametrize("role", ["system", "user", "assistant", "tool"])
def test_a_placeholder_that_is_typed_stays_text(sessions, name, role):
    session = sessions[name]
    token_id = session.engine.info.pictures.token_id
    typed = user(f"{PLACEHOLDER}\ufffc<|image_", SMALL, "pad|><|image_", "pad|>") | {"role": role}
    encoded, _ = encode(session, user("Hi"), typed, user("And?"))
    [picture] = encoded.pictures
    assert [at for at, id_ in enumerate(encoded.token_ids) if id_ == token_id] == [*range(picture.start, picture.end)]
    assert token_id not in encode(session, user(PLACEHOLDER))[0].token_ids


def test_resume_points_lie_behind_the_pictures_tokens(sessions):
    first = [user(SMALL, "Hi"), {"role": "assistant", "content": "Yes?"}, user(WIDE, "This.")]
    shorter, _ = encode(sessions["parts"], *first)
    longer, _ = encode(sessions["parts"], *first, {"role": "assistant", "content": "Ah."})
    assert longer.resume_points == (len(shorter.token_ids), len(longer.token_ids))
