from tokenloom.core.protocol import EngineRequest
from tokenloom.workers.router import Router


def place(router, name, prompt, salt=""):
    return router.place(EngineRequest(id=name, prompt_token_ids=list(prompt), max_tokens=1, cache_salt=salt))


def test_unrelated_requests_spread_by_load():
    router = Router(3)
    assert [place(router, str(n), [n] * 100) for n in range(6)] == [0, 1, 2, 0, 1, 2]
    router.note_progress("1", ended=True)
    assert place(router, "next", [9] * 100) == 1


def test_a_conversation_returns_to_its_cache_unless_that_group_is_far_busier():
    router = Router(2)
    place(router, "other", [7] * 50)
    assert place(router, "first", range(2000)) == 1
    for name in ("other", "first"):
        router.note_progress(name, ended=True)
    assert place(router, "stranger", range(2100), salt="tenant") == 0
    router.note_progress("stranger", ended=True)
    groups = [place(router, str(n), range(2100)) for n in range(20)]
    assert groups[:5] == [1] * 5
    assert 0 in groups
