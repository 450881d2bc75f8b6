import random
import subprocess
import sys
from collections import Counter, defaultdict

import msgspec
import pytest

from tokenloom.core.pages import NULL_PAGE
from tokenloom.core.pictures import Picture
from tokenloom.core.protocol import EngineRequest
from tokenloom.scheduler.host_tier import HostTierConfig
from tokenloom.scheduler.paging import Paging
from tokenloom.scheduler.scheduler import Scheduler, SchedulerConfig
from tokenloom.scheduler.sequence import SequenceState
from tokenloom.scheduler.step_plan import Copies, StepOutput, StepPlan

STOP = 0


def make_scheduler(pages=64, paging=Paging(4), seqs=8, tokens=64, query_lens=None, **settings):  # noqa: B008
    return Scheduler(SchedulerConfig(pages, seqs, tokens, paging, **settings), query_lens and ScriptedPacer(query_lens))


class ScriptedPacer:
    def __init__(self, query_lens):
        self.query_len = lambda slots: query_lens()
        self.admit = self.record = lambda *arguments: None


def commit_nines(scheduler, plan):
    return scheduler.commit(plan, StepOutput([[9]] * len(plan.sample_rows)))


def request(name, prompt, max_tokens=4, **settings):
    return EngineRequest(id=name, prompt_token_ids=list(prompt), max_tokens=max_tokens, **settings)


def next_token(tokens):
    return hash(tuple(tokens)) % 23


class Device:
    """Runs plans as a GPU would, but caches each token's whole prefix in place of its keys, and checks every read."""

    def __init__(self, paging, draw):
        self.paging, self.draw = paging, draw
        self.tables = defaultdict(dict)
        self.memory, self.states, self.tokens, self.requests = {}, {}, {}, {}
        self.host_memory, self.host_states, self.adapters, self.adapter_slots = {}, {}, {}, {}

    def run(self, plan, query_len):
        """Copies that run beside the step read their pages at its end, and their targets hold rubbish until then."""
        pools = [
            (plan.page_copies or Copies(), self.memory, self.host_memory, range(self.paging.page_size)),
            (plan.state_copies or Copies(), self.states, self.host_states, [0]),
        ]
        for copies, memory, host, offsets in pools:
            host |= {(into, at): memory[page, at] for into, page in copies.urgent_stores.items() for at in offsets}
            memory |= {(page, at): "on its way" for page in copies.loads.values() for at in offsets}
        before = [{page: memory[page, 0] for page in copies.stores.values()} for copies, memory, _, _ in pools]
        output = self.compute(plan, query_len)
        for (copies, memory, host, offsets), stored in zip(pools, before, strict=True):
            assert all(memory[page, at] == "on its way" for page in copies.loads.values() for at in offsets)
            assert all(memory[page, 0] is content for page, content in stored.items())
            memory |= {(page, at): host[source, at] for source, page in copies.loads.items() for at in offsets}
            host |= {(into, at): memory[page, at] for into, page in copies.stores.items() for at in offsets}
        return output

    def compute(self, plan, query_len):
        for update in plan.block_table_updates:
            self.tables[update.group, update.slot].update(enumerate(update.pages, update.first))
        for admission in plan.admitted:
            own = self.requests[admission.slot] = admission.request
            self.tokens[admission.slot] = [(own.cache_salt, own.adapter), *admission.token_ids]
            self.adapters[admission.adapter_slot], self.adapter_slots[admission.slot] = (
                own.adapter,
                admission.adapter_slot,
            )
        spans, results = [], []
        for _, slot, most, _ in plan.decodes:
            assert query_len <= most
            start, kept = len(self.tokens[slot]) - 2, self.draw.randint(1, query_len)
            if interval := self.paging.state_interval:
                kept = min(kept, interval - start % interval)
            spans.append((slot, start, start + kept, start + query_len, start))
            results.append(self.sample(slot, kept))
        for chunk in plan.chunks:
            assert chunk.token_ids == self.tokens[chunk.slot][1 + chunk.start : 1 + chunk.end]
            for picture in self.requests[chunk.slot].pictures:
                is_cut = picture.start < chunk.start < picture.end or picture.start < chunk.end < picture.end
                assert not (picture.is_bidirectional and is_cut)
            spans.append((chunk.slot, chunk.start, chunk.end, chunk.end, chunk.end - 1))
            results += [self.sample(chunk.slot, 1)] if chunk.samples else []
        assert all(self.adapters[self.adapter_slots[slot]] == self.requests[slot].adapter for slot, *_ in spans)
        written = Counter(self.locate(*at) for slot, start, _, end, _ in spans for at in self.cells(slot, start, end))
        assert max(written.values(), default=1) == 1
        for slot, start, end, rejected_end, _ in spans:
            for cell in self.cells(slot, start, rejected_end):
                self.memory[self.locate(*cell)] = self.content(*cell) if cell[2] < end else "a rejected draft"
        for slot, start, end, _, _ in spans:
            for cell in self.cells(slot, start, end, reads=True):
                assert self.memory[self.locate(*cell)] == self.content(*cell)
        if self.paging.state_interval:
            self.advance_states(spans)
        return StepOutput(results, query_len, draft_matches=[0] * len(results))

    def sample(self, slot, count):
        for _ in range(count):
            self.tokens[slot].append(next_token(self.tokens[slot][1:]))
        return self.tokens[slot][-count:]

    def cells(self, slot, start, end, reads=False):
        for group, window in enumerate(self.paging.windows):
            first = (max(0, start + 1 - window) if window else 0) if reads else start
            yield from ((group, slot, position) for position in range(first, end))

    def locate(self, group, slot, position):
        page = self.tables[group, slot][position // self.paging.page_size]
        assert page != NULL_PAGE
        return page, position % self.paging.page_size

    def content(self, group, slot, position):
        return group, self.prefix(slot, position + 1 + self.paging.lookahead)

    def prefix(self, slot, length):
        return self.tokens[slot][: length + 1], [p for p in self.requests[slot].pictures if p.start < length]

    def advance_states(self, spans):
        size, after = self.paging.page_size, {}
        for slot, start, end, _, target_position in spans:
            table = self.tables[len(self.paging.windows), slot]
            if start:
                assert self.states[table[(start - 1) // size], 0] == self.prefix(slot, start)
            target = table[target_position // size], 0
            assert target not in after
            after[target] = self.prefix(slot, end)
        self.states |= after


def assert_ref_counts_add_up(scheduler):
    sequences = scheduler.sequences.values()
    held = Counter(page for s in sequences for pages in s.block_tables for page in pages if page != NULL_PAGE)
    assert all(scheduler.pool.ref_count(page) == held[page] for page in range(1, scheduler.pool.total + 1))
    assert scheduler.pool.available == scheduler.pool.total - len(held)


@pytest.mark.parametrize("seed", range(150))
def test_no_page_or_state_is_leaked_or_shared_wrongly_and_every_request_ends(seed):
    draw = random.Random(seed)
    size, most = draw.choice([1, 2, 4]), draw.choice([1, 1, 4])
    paging = Paging(
        size,
        windows=draw.choice([(None,), (None,), (5,), (None, 3, 9)]),
        state_interval=draw.choice([None, size if most == 1 else 12]),
        lookahead=draw.choice([0, 1]) if most > 1 else 0,
    )
    seqs, step = draw.randint(1, 6), draw.choice([3, 16, 64])
    picture_length = 6 if seed % 3 == 0 and not paging.state_interval else 0
    pages = paging.most_held(70 + most - 1, max(step, 2 * most, picture_length)) + draw.choice([0, 5, 100])
    states = 2 * seqs + draw.choice([0, 20]) if paging.state_interval else 0
    host_sizes, copy_time = (draw.choice([3, 40, 1000]), draw.choice([1, 50])), draw.choice([0.01, 0.3])
    host_tier = HostTierConfig(*host_sizes, copy_time, copy_time, draw.choice([0.1, 10]), draw.choice([0, 8, 100]))
    settings = {"num_states": states, "prefix_caching": seed % 10 > 0, "host_tier": host_tier if seed % 2 else None}
    settings["prefilled_after_picture"] = 7 * (seed % 4 < 2)
    scheduler = make_scheduler(pages, paging, seqs, step, lambda: draw.randint(1, most), max_adapters=2, **settings)
    device, histories = Device(paging, draw), [[1]]
    requests, outputs, ended, launched = {}, defaultdict(list), set(), None
    for _ in range(20_000):
        if len(requests) < 40 and draw.random() < 0.2:
            base = draw.choice(histories)
            prompt = (base[: draw.choice([draw.randint(1, 50), 50])] + draw.choices(range(3), k=draw.randint(0, 20)))[
                :50
            ]
            name, salt = str(len(requests)), draw.choice(["", "", "tenant"])
            settings = {"stop_token_ids": [STOP], "cache_salt": salt, "resume_points": (draw.randint(0, 60),)}
            settings["adapter"] = draw.choice(["", "", "a", "b", "c"]) if seed % 7 < 2 else ""
            if seed % 3 == 0:
                starts, key = [at for at in (3, 17) if at + 6 <= len(prompt)], draw.choice([b"cat", b"dog"])
                both_ways = bool(picture_length)
                settings["pictures"] = [
                    Picture(key=key, start=at, end=at + 6, is_bidirectional=both_ways) for at in starts
                ]
            requests[name] = request(name, prompt, draw.randint(0, 20), **settings)
            scheduler.add(requests[name])
        if scheduler.sequences and draw.random() < 0.03:
            name = draw.choice(sorted(scheduler.sequences))
            scheduler.cancel(name)
            ended.add(name)
        if draw.random() < 0.002:
            scheduler.reset_prefix_cache()
        plan = scheduler.plan_step()
        query_len = 1 if plan.chunks else plan.max_query_len
        assert plan.num_tokens <= step + picture_length
        for row in plan.decodes:
            behind = [len(device.tokens[row.slot]) - 2 - p.end for p in requests[row.request_id].pictures]
            assert all(tokens >= scheduler.config.prefilled_after_picture for tokens in behind)
        before, launched = launched, (plan, device.run(plan, query_len))  # the step before is still under way
        for event in scheduler.commit(*before) if before else ():
            name, reason = event.request_id, event.finish_reason
            assert name not in ended
            outputs[name] += event.token_ids
            if reason:
                ended.add(name)
                histories.append(requests[name].prompt_token_ids + outputs[name])
                assert reason == "stop" or len(outputs[name]) == requests[name].max_tokens
        assert_ref_counts_add_up(scheduler)
        if len(ended) == 40:
            break
    assert ended == set(requests)
    assert (scheduler.pool.available, scheduler.state_pool.available) == (pages, states)
    if scheduler.host_tier:
        assert (scheduler.pool.host.available, scheduler.state_pool.host.available) == host_sizes
    for name, output in outputs.items():
        tokens = requests[name].prompt_token_ids
        assert output == [next_token(tokens + output[:count]) for count in range(len(output))]
        assert STOP not in output[:-1]


def run_to_the_end(scheduler):
    while scheduler.sequences:
        plan = scheduler.plan_step()
        commit_nines(scheduler, plan)


def hit_of(scheduler, prompt, **settings):
    scheduler.add(request("a", prompt, **settings))
    sequence = scheduler.sequences["a"]
    run_to_the_end(scheduler)
    return sequence.num_cached_tokens


def test_a_cancelled_request_returns_its_pages():
    scheduler = make_scheduler(pages=12)
    scheduler.add(request("a", range(40)))
    scheduler.plan_step()
    assert scheduler.pool.available == 2
    scheduler.cancel("a")
    assert scheduler.pool.available == 12


def test_a_prefix_is_reused_only_with_all_that_came_before_it_and_the_same_salt():
    scheduler = make_scheduler()
    hit_of(scheduler, range(13))
    assert hit_of(scheduler, [*range(13), 9, 9, 9, 5]) == 16
    assert hit_of(scheduler, [7, *range(1, 13)]) == 0
    assert hit_of(scheduler, range(4, 13)) == 0
    assert hit_of(scheduler, range(13), cache_salt="other") == 0


def test_another_adapter_or_picture_has_its_own_pages():
    scheduler = make_scheduler()
    cat, dog = ([Picture(key=key, start=9, end=15)] for key in (b"cat", b"dog"))
    assert [hit_of(scheduler, range(21), pictures=pictures) for pictures in (cat, dog, cat, [])] == [0, 8, 20, 8]
    assert [hit_of(scheduler, range(21), adapter=adapter) for adapter in "aba"] == [0, 0, 20]


def test_streams_wait_for_few_pictures_in_a_step():
    scheduler = make_scheduler(pages=5000, tokens=8192)
    scheduler.add(request("stream", range(5), max_tokens=1000))
    commit_nines(scheduler, scheduler.plan_step())
    pictures = [Picture(key=bytes([at]), start=at * 500, end=at * 500 + 490) for at in range(5)]
    scheduler.add(request("album", range(2600), pictures=pictures))
    assert [scheduler.plan_step().chunks[0].end for _ in range(3)] == [1000, 2000, 2600]


def test_requests_overtake_one_whose_adapter_has_no_slot_but_not_for_ever():
    scheduler = make_scheduler(pages=5000, max_adapters=1)
    admitted = []
    for step in range(400):
        scheduler.add(request(f"busy {step}", [1], adapter="busy"))
        if step == 5:
            scheduler.add(request("rare", [1], adapter="rare"))
            scheduler.add(request("base", [1]))
        plan = scheduler.plan_step()
        admitted += [admission.request.id for admission in plan.admitted]
        commit_nines(scheduler, plan)
    assert admitted.index("base") < admitted.index("busy 100") < admitted.index("rare") < admitted.index("busy 300")


@pytest.mark.parametrize(("page_time", "reused"), [(3.9, 40), (4.1, 0)])
def test_a_prefix_comes_back_from_the_host_unless_computing_is_faster(page_time, reused):
    scheduler = make_scheduler(pages=11, host_tier=HostTierConfig(100, 0, page_time, 0, 1, 0))
    assert [hit_of(scheduler, [first] * 41) for first in (1, 2, 1)] == [0, 0, reused]
    assert scheduler.stats().host_cached_tokens == reused


def test_a_stream_goes_on_while_a_prefix_comes_back_once_for_all_who_share_it():
    scheduler = make_scheduler(pages=150, tokens=512, host_tier=HostTierConfig(1000, 0, 1, 0, 10, 100))
    hit_of(scheduler, [1] * 401)
    hit_of(scheduler, [2] * 596)
    scheduler.add(request("stream", [3], max_tokens=50))
    commit_nines(scheduler, scheduler.plan_step())
    for name in "bc":
        scheduler.add(request(name, [1] * 401))
    loads = []
    while "b" in scheduler.sequences or "c" in scheduler.sequences:
        plan = scheduler.plan_step()
        assert plan.decodes[0].request_id == "stream"
        loads.append(len(plan.page_copies.loads))
        commit_nines(scheduler, plan)
    assert (max(loads), sum(loads), scheduler.stats().cached_tokens) == (11, 100, 800)


def test_pages_are_stored_before_they_are_needed():
    scheduler = make_scheduler(pages=200, host_tier=HostTierConfig(1000, 0, 1, 0, 10, 50))
    urgent = stored = 0
    for first in range(30):
        scheduler.add(request("a", [first] * 100))
        while scheduler.sequences:
            plan = scheduler.plan_step()
            urgent, stored = urgent + len(plan.page_copies.urgent_stores), stored + len(plan.page_copies.stores)
            commit_nines(scheduler, plan)
    assert urgent == 0 and stored >= 30 * 25 - 200


def test_a_window_frees_what_has_left_it():
    scheduler = make_scheduler(paging=Paging(4, windows=(6,)), tokens=8)
    scheduler.add(request("a", range(100), max_tokens=100))
    while scheduler.sequences:
        plan = scheduler.plan_step()
        assert scheduler.stats().used_pages <= 4
        commit_nines(scheduler, plan)


def test_states_are_kept_where_a_later_request_will_resume():
    scheduler = make_scheduler(pages=500, paging=Paging(4, state_interval=4), num_states=32)
    system = list(range(100, 150))
    assert hit_of(scheduler, [*system, *[1] * 60], resume_points=(81,), max_tokens=30) == 0
    assert hit_of(scheduler, [*system, *[1] * 35, 2, 2]) == 80  # where the front end said
    assert hit_of(scheduler, [*system, *[1] * 60, 2]) == 108  # at the prompt's end
    assert hit_of(scheduler, [*system, *[1] * 60, *[9] * 30, 2]) == 136  # at the reply's end
    assert hit_of(scheduler, [*system, *[3] * 30]) == 0
    assert hit_of(scheduler, [*system, *[4] * 30]) == 48  # where the request before branched off


def test_a_reply_that_ends_just_short_of_a_checkpoint_resumes_from_the_one_before():
    for length in range(58, 70):
        scheduler = make_scheduler(paging=Paging(4, state_interval=32), num_states=4)
        scheduler.pacer = ScriptedPacer(lambda: 5)
        scheduler.add(request("first", [1], max_tokens=200, stop_token_ids=[STOP]))
        sequence, before = scheduler.sequences["first"], None
        while scheduler.sequences:
            plan, before = before, scheduler.plan_step()
            if plan:
                scheduler.commit(plan, StepOutput([[9 if len(sequence.token_ids) < length else STOP]], 1, [0]))
        scheduler.pacer = None
        assert hit_of(scheduler, [*sequence.token_ids, 2]) == length // 32 * 32


def test_waiting_prompts_are_looked_up_once_and_hold_up_no_short_one(monkeypatch):
    scheduler, lookups = make_scheduler(pages=5000, seqs=32), Counter()
    find = SequenceState.find_prefix
    monkeypatch.setattr(SequenceState, "find_prefix", lambda s, limit: lookups.update([s.request.id]) or find(s, limit))
    for name in range(12):
        scheduler.add(request(str(name), [name] * 1000))
    for _ in range(5):
        commit_nines(scheduler, scheduler.plan_step())
    assert set(lookups.values()) == {1}
    scheduler.add(request("short", [5, 6]))
    assert [row.request_id for row in scheduler.plan_step().sample_rows] == ["short"]


def test_a_prompt_takes_shorter_steps_while_another_group_streams():
    scheduler = make_scheduler(pages=5000, tokens=8192)
    scheduler.add(request("long", range(15_000)))
    assert [scheduler.plan_step(others_decode=others).num_tokens for others in (True, False)] == [4096, 8192]


def sizes_of_steps_with_prompts(requests, length):
    scheduler = make_scheduler(pages=50_000, tokens=8192, seqs=64, costly_context=16384)
    for name in range(requests):
        scheduler.add(request(str(name), [name] * length, max_tokens=100))
    sizes = []
    while (plan := scheduler.plan_step()).chunks:
        sizes.append(plan.num_tokens)
        commit_nines(scheduler, plan)
    return sizes


@pytest.mark.parametrize("length", [512, 1000, 5000])
def test_full_steps_beside_streams_come_in_whole_tiles(length):
    sizes = sizes_of_steps_with_prompts(40, length)
    assert len(sizes) > 3
    assert [size for size in sizes[:-1] if size % 128 or size < 3072] == []


def test_a_chunk_that_is_slightly_dear_costs_the_step_no_tile():
    sizes = sizes_of_steps_with_prompts(64, 512)
    assert sizes[:-1] == [8192] + [4096] * 6


def test_a_lone_prompt_takes_full_steps_until_attention_triples_their_time():
    scheduler = make_scheduler(pages=20_000, tokens=8192, costly_context=16384)
    scheduler.add(request("long", range(70_000)))
    assert [scheduler.plan_step().num_tokens for _ in range(7)] == [8192] * 5 + [7040, 6272]


def test_a_long_prompt_leaves_room_for_streams_and_short_prompts():
    scheduler = make_scheduler(pages=20_000, tokens=8192, costly_context=16384)
    scheduler.add(request("stream", range(5), max_tokens=1000))
    commit_nines(scheduler, scheduler.plan_step())
    scheduler.add(request("long", range(50_000)))
    lengths = []
    while not scheduler.sequences["long"].is_decoding:
        scheduler.add(request(f"short {len(lengths)}", [len(lengths)] * 30, max_tokens=1))
        plan = scheduler.plan_step()
        drawn = {row.request_id for row in plan.sample_rows}
        assert "stream" in drawn
        assert not lengths or f"short {len(lengths)}" in drawn
        lengths.append(plan.num_tokens)
        commit_nines(scheduler, plan)
    assert max(lengths) <= 4096
    assert lengths[-2] < lengths[0] / 3  # attention makes late tokens dear


def test_a_plan_is_plain_data():
    scheduler = make_scheduler(tokens=8)
    for name, length in (("short", 2), ("long", 30)):
        scheduler.add(request(name, range(length), prompt_logprobs=1))
    for _ in range(3):
        plan = scheduler.plan_step()
        saved = msgspec.msgpack.encode(plan)
        commit_nines(scheduler, plan)
        assert msgspec.msgpack.decode(saved, type=StepPlan).chunks == plan.chunks != []
        assert msgspec.msgpack.encode(plan) == saved


def test_a_step_under_way_gives_nothing_to_a_later_request_of_the_same_id():
    scheduler = make_scheduler()
    scheduler.add(request("a", [1, 2]))
    earlier = scheduler.plan_step()
    scheduler.cancel("a")
    scheduler.add(request("a", [3, 4]))
    later = scheduler.plan_step()
    assert commit_nines(scheduler, earlier) == []
    assert [event.token_ids for event in commit_nines(scheduler, later)] == [[9]]


def test_the_scheduler_imports_no_torch():
    program = "import sys, tokenloom.scheduler.scheduler; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0
