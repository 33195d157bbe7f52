"""Programs are plain asyncio, and strategies like any other."""

import asyncio
import gc
import inspect
import pickle
import threading
import traceback
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest

import decodelab
from decodelab import (
    SMC,
    BeamHF,
    Engine,
    Greedy,
    Guidance,
    Request,
    Sampling,
    Speculative,
    StepBeam,
    check_strategy,
    score_nodes,
)
from decodelab.engine.base.graphs import Graphs
from tests.cache_free import letter_tokenizer
from tests.models import shared, spoiled, tiny
from tests.programs import assert_idle, best_steps, in_spans, inspected, wandering
from tests.references import assert_same, close

PROMPTS = [[3, 4], [5], [6, 7, 8]]


@pytest.fixture
def engine():
    engine = Engine(shared(), letter_tokenizer())
    yield engine
    assert_idle(engine)


def test_a_program_is_a_strategy_whose_arguments_are_the_functions():
    assert str(inspect.signature(best_steps)) == "(width=4)"
    assert best_steps() == best_steps(4) == pickle.loads(pickle.dumps(best_steps(width=4))) != best_steps(width=8)
    assert repr(best_steps(8)) == "best_steps(width=8)"
    with pytest.raises(TypeError, match=r"best_steps\(\): got an unexpected keyword argument 'wide'"):
        best_steps(wide=2)
    with pytest.raises(TypeError, match=r"write best_steps\(\)"):
        Engine(shared()).generate([[3]], best_steps)
    with pytest.raises(TypeError, match="must be an async def"):
        decodelab.program(lambda node: node)


def test_its_arguments_may_have_the_names_of_a_strategys_methods(engine):
    @decodelab.program
    async def stepping(node, step=2, *, bounds=(), run=None):
        return await node.generate(max_new_tokens=step)

    assert len(engine.generate([[3]], stepping(step=3, run=1), ignore_eos=True)[0].outputs[0].token_ids) == 3


def test_outputs_have_the_programs_order_scores_and_extras(engine):
    @decodelab.program
    async def returning(root):
        first, second = await root.generate(Sampling(2), max_new_tokens=2)
        return [second.output(-7, answer="a", votes=(1, 2)), first, root]

    (result,) = engine.generate(Request([3], id="r"), returning(), ignore_eos=True)
    assert [(one.id, one.index, one.finish_reason) for one in result.outputs] == [
        (f"{i}_r", i, "stop") for i in range(3)
    ]
    assert [one.score for one in result.outputs] == [-7, result.outputs[1].logprob, 0]
    assert result.outputs[0].extras == {"answer": "a", "votes": [1, 2]}
    assert pickle.loads(pickle.dumps(result)) == result
    assert {type(one) for one in result.outputs} == {decodelab.Output}


def test_waiting_programs_share_their_steps(engine, pace):
    engine.generate(PROMPTS * 5, in_spans(longest=1), max_new_tokens=6, ignore_eos=True)
    assert engine.stats.steps == 6


def test_programs_run_on_their_callers_thread_even_inside_an_event_loop(engine):
    @decodelab.program
    async def noting(node):
        await asyncio.sleep(0.001)
        places.append((threading.get_ident(), asyncio.get_running_loop()))
        return await node.generate(max_new_tokens=await asyncio.to_thread(len, "ab"))

    async def cell():
        blocking = engine.generate(PROMPTS[:1], noting())
        assert_same(await engine.agenerate(PROMPTS[:1], noting()), blocking)
        return asyncio.get_running_loop()

    places = []
    loop = asyncio.run(cell())
    assert [thread for thread, _ in places] == [threading.get_ident()] * 2
    assert places[0][1].is_closed()
    assert places[0][1] is not loop
    assert places[1][1] is loop


def test_calls_from_threads_and_tasks_and_a_stream_give_the_same(engine):
    def options(seed):
        return {"prompts": PROMPTS, "strategy": wandering(2), "seed": seed}

    async def together():
        return await asyncio.gather(*(engine.agenerate(**options(seed)) for seed in range(3)))

    expected = [engine.generate(**options(seed)) for seed in range(3)]
    with ThreadPoolExecutor(3) as threads:
        threaded = list(threads.map(lambda seed: engine.generate(**options(seed)), range(3)))
    for found in threaded, asyncio.run(together()):
        for results, same in zip(found, expected, strict=True):
            assert_same(results, same)
    events = list(engine.stream(**options(0)))
    assert_same(sorted((event.result for event in events if event.finished), key=lambda one: one.id), expected[0])
    assert len(events) == sum(len(result.outputs) for result in expected[0])


def test_others_go_on_while_one_awaits_a_tool(engine):
    @decodelab.program
    async def waiting(node):
        if node.request.id == "0":
            await tool.wait()
        return await node.generate()

    tool, order = asyncio.Event(), []
    engine.generate(PROMPTS[:2], waiting(), on_result=lambda result: (order.append(result.id), tool.set()))
    assert order == ["1", "0"]


def test_a_cancelled_span_stops_and_one_that_is_left_ends_with_its_program(engine, pace):
    @decodelab.program
    async def racing(node):
        tasks = [asyncio.create_task(node.generate(Sampling(), max_new_tokens=size)) for size in (3, 200, 200)]
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        tasks[1].cancel()
        left.append(tasks[2])
        return await tasks[0].result()[0].generate(max_new_tokens=5)

    left = []
    (result,) = engine.generate([[3]], racing(), max_new_tokens=200, ignore_eos=True)
    assert len(result.outputs[0].token_ids) == 8
    assert left[0].cancelled()
    assert 8 + 3 + 8 <= result.stats.rows <= 26


def test_an_exception_names_its_request_and_keeps_its_traceback(engine):
    @decodelab.program
    async def failing(node):
        try:
            (node,) = await node.generate(max_new_tokens=2 if node.request.id == "1" else 99)
            return node.request.record["missing"]
        finally:
            ended.append(node.request.id)

    ended = []
    with pytest.raises(KeyError, match="raised by failing for the request '1'") as caught:
        engine.generate(PROMPTS, failing(), max_new_tokens=99, ignore_eos=True)
    assert traceback.extract_tb(caught.value.__traceback__)[-1].line == 'return node.request.record["missing"]'
    assert sorted(ended) == ["0", "1", "2"]


def test_a_program_can_give_up_on_its_own_request(engine):
    @decodelab.program
    async def picky(node):
        if node.request.id == "1":
            raise decodelab.SearchFailed("no proof in 3 tries")
        return await node.generate()

    errors = [result.error for result in engine.generate(PROMPTS, picky())]
    assert errors == [None, "picky gave up: no proof in 3 tries", None]


@pytest.mark.parametrize("error", [KeyboardInterrupt, ZeroDivisionError])
@pytest.mark.parametrize("inside", ["program", "processor", "scorer"])
def test_the_engine_is_sound_after_an_exception_anywhere(engine, error, inside):
    def fail(*_):
        raise error

    @decodelab.program
    async def failing(node):
        (node,) = await node.generate(max_new_tokens=2, logits_processor=[fail] * (inside == "processor"))
        await score_nodes(fail, [node]) if inside == "scorer" else fail()

    expected = engine.generate(PROMPTS, in_spans())
    with pytest.raises(error):
        engine.generate([Request([2], Greedy(), id="other"), *PROMPTS], failing())
    assert_idle(engine)
    assert_same(engine.generate(PROMPTS, in_spans()), expected)


async def spinning(node):
    (node,) = await node.generate()
    while True:
        await node.generate()


async def working(node):
    while True:
        await node.generate(Sampling(2))


async def stuck(node):
    await asyncio.Event().wait()


async def stubborn(node):
    for _ in range(50):
        try:
            await node.generate()
        except BaseException:
            continue
    await stuck(node)


@pytest.mark.parametrize("endless", [spinning, working, stuck, stubborn])
def test_a_program_that_never_ends_can_be_aborted(engine, endless):
    requests = [Request([3], decodelab.program(endless)(), id="endless"), Request([4], in_spans(), id="other")]
    timer = threading.Timer(0.05, engine.abort, ["endless"])
    aborted, other = engine.generate(requests, on_result=lambda result: result.id == "other" and timer.start())
    assert (aborted.error, other.error) == ("the request was aborted", None)


def test_cancelling_a_call_or_dropping_a_stream_ends_its_programs(engine):
    @decodelab.program
    async def cleaning(node):
        try:
            return await (node.generate() if node.request.id == "0" else working(node))
        finally:
            await asyncio.sleep(0)
            ended.append(node.request.id)

    async def cancelling():
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(engine.agenerate(PROMPTS, cleaning(), max_new_tokens=2), 0.2)
        assert asyncio.all_tasks() == {asyncio.current_task()}

    ended = []
    asyncio.run(cancelling())
    assert_idle(engine)
    next(engine.stream(PROMPTS, cleaning()))
    assert sorted(ended) == ["0", "0", "1", "1", "2", "2"]


def test_nothing_of_a_program_outlives_its_call(engine):
    @decodelab.program
    async def holding(node):
        found = await node.generate(Sampling(2), max_new_tokens=3)
        references.extend(map(weakref.ref, (node, *found, node.request)))
        return found

    references, threads = [], threading.active_count()
    results = engine.generate(PROMPTS, holding())
    gc.collect()
    assert results
    assert [reference() for reference in references] == [None] * 12
    assert threading.active_count() == threads


def test_a_result_with_unread_details_holds_no_keys():
    with Engine(shared()) as engine:
        (result,) = engine.generate([[3]], in_spans(), logprobs=2, max_new_tokens=6)
        cache = weakref.ref(engine._core.runner.cache)
    gc.collect()
    assert cache() is None
    assert [len(one.top) for one in result.outputs[0].details] == [2] * 6


@pytest.mark.parametrize("pace", ["ahead"], indirect=True)
def test_spans_that_call_the_host_keep_their_graphs_until_their_call_ends(pace, monkeypatch):
    @decodelab.program
    async def resampling(node, potential):
        for _ in range(3):
            await node.generate(SMC(potential, 2), max_new_tokens=3)
            rounds.append(len(captures))
        return node

    def potential(candidates):
        return [sum(one.token_ids) % 5 for one in candidates]

    rounds, captures, capture, engine = [], [], Graphs._capture, Engine(shared(), letter_tokenizer())
    monkeypatch.setattr(Graphs, "_capture", lambda *given: captures.append(None) or capture(*given))
    engine.generate([[3]], resampling(potential), ignore_eos=True)
    assert captures
    assert rounds == [rounds[0]] * 3
    reference, potential = weakref.ref(potential), None
    gc.collect()
    assert reference() is None


def test_a_node_can_be_read_after_its_program_but_not_continued(engine):
    (node,) = inspected(lambda root: root.generate(max_new_tokens=3), engine, ignore_eos=True)
    assert node.text.startswith(node[:2].text)
    assert len(node[:-1]) == 2
    assert node[:0]
    with pytest.raises(RuntimeError, match="has ended"):
        asyncio.run(node.generate())


def test_a_fault_in_a_span_fails_only_its_request():
    @decodelab.program
    async def extending(node):
        return await (await node.extend(node.request.prompt[:1] * 2)).generate(suppress_tokens=[9], max_new_tokens=2)

    engine = Engine(spoiled(tiny(), 9))
    failed, sound = engine.generate(
        [Request([2], in_spans(), id="a", prefix_allowed_tokens_fn=lambda *_: [9]), [3]], extending()
    )
    assert failed.error
    assert not failed.outputs
    assert sound.error is None
    assert_idle(engine)


def test_nothing_follows_a_finished_node_or_one_whose_tokens_are_all_banned(engine):
    async def ending(root):
        (whole,) = await root.generate()
        return (
            await whole.generate(),
            await root.generate(suppress_tokens=list(range(19))),
            await whole.extend("a"),
            whole,
        )

    after_end, after_bans, extended, whole = inspected(ending, engine, max_new_tokens=2)
    assert after_end == after_bans == []
    assert (extended.token_ids, extended.finished) == (whole.token_ids, True)
    (result,) = engine.generate([[3]], in_spans(), suppress_tokens=list(range(19)))
    assert "in_spans finished nothing" in result.error


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda node: node.generate(Sampling), r"write Sampling\(\)"),
        (lambda node: node.generate(temperature=0.5), "unknown option 'temperature'"),
        (lambda node: node.generate(ignore_eos=True), "ignore_eos holds for the whole request"),
        (lambda node: node.generate(until=""), "until holds an empty string"),
        (lambda node: node.generate(max_new_tokens=0), "max_new_tokens must be"),
        (lambda node: node.generate(max_new_tokens=1, min_new_tokens=2), "exceeds"),
        (lambda node: node.generate(logprobs=1, logprobs_of="processed"), "asks for processed logprobs"),
        (lambda node: node.extend([19]), "each id to extend with"),
        (lambda node: node.extend(3), "extend takes a string or a list"),
        (lambda node: node.next_logprobs(top=0), "top must be"),
        (lambda node: node[2], r"node\[:i\]"),
        (lambda node: node[1:], r"node\[:i\]"),
        (lambda node: node.output(when=object()), "when must be a number"),
        (lambda node: node.output("high"), "score must be a number"),
        (lambda node: score_nodes(len, ["text"]), "a list of a program's nodes"),
    ],
)
def test_a_wrong_argument_is_named(engine, function, message):
    with pytest.raises((TypeError, ValueError), match=message):
        inspected(function, engine, logprobs=0)


def test_a_wrong_return_value_or_use_is_named(engine):
    @decodelab.program
    async def returning(node, value):
        kept.append(node)
        return value(node)

    kept = []
    with pytest.raises(TypeError, match="returning must return a node"):
        engine.generate([[3]], returning(lambda node: node.text))
    with pytest.raises(ValueError, match="does not come from its root"):
        engine.generate([[3]], returning(lambda _: kept[0]))
    with pytest.raises(ValueError, match="which best_steps does not keep"):
        engine.generate([[3]], best_steps(), output_scores=True)
    for wrapper in Guidance, lambda base: Speculative("ngram", base=base):
        with pytest.raises(TypeError, match="base must be Greedy"):
            wrapper(base=best_steps())


def test_a_program_may_call_its_own_engine_and_run_inside_a_scorer(engine):
    async def rescoring(root):
        (node,) = await root.generate(max_new_tokens=3)
        (again,) = await engine.agenerate([root.request.prompt], in_spans(), max_new_tokens=3)
        (scored,) = engine.score([root.request.prompt], [node.token_ids])
        return node.logprob, again.outputs[0].logprob, scored.outputs[0].logprob

    def potential(candidates):
        assert inspected(rescoring, engine) == close((own,) * 3)
        return [0.0] * len(candidates)

    own = inspected(rescoring, engine)[0]
    assert engine.generate([[3]], decodelab.SMC(potential, 2), max_new_tokens=2)[0].error is None


def test_a_trace_shows_the_whole_tree_whenever_its_spans_ran(engine):
    @decodelab.program
    async def searching(root):
        first, _ = await root.generate(BeamHF(2, num_return_sequences=2), max_new_tokens=3)
        long, short = await asyncio.gather(
            first[:2].extend([4, 5, 6, 7, 8]), first.generate(Sampling(2), max_new_tokens=2)
        )
        return [(await long.generate(Speculative("ngram", 2), max_new_tokens=4))[0].output(1.5), short[0]]

    options = {"trace": True, "seed": 0, "ignore_eos": True}
    (result,) = engine.generate([[3]], searching(), **options)
    frame, trace = result.trace.to_frame(), result.trace
    for output, path in zip(result.outputs, trace.paths, strict=True):
        assert trace.token[path].tolist() == output.token_ids
        assert "".join(frame.text[path]).replace("<end>", "") == output.text
        assert frame.given[path].tolist() == output.given
        assert frame.position[path].tolist() == list(range(len(path)))
        assert (frame.total[path[-1]], frame.score[path[-1]]) == close((output.logprob, output.score))
    assert frame.fate.value_counts()["finished"] == 2
    assert "pruned" in set(frame.fate)
    assert "searching" in trace.draw().svg
    crowded = Engine(shared(), letter_tokenizer(), 24, 4).generate([[3], [4, 5]], searching(), **options)[0].trace
    assert (crowded.parent.tolist(), crowded.token.tolist()) == (trace.parent.tolist(), trace.token.tolist())


def test_a_trace_tells_apart_the_runs_of_an_inner_program_whose_seed_is_pinned(engine):
    lines = in_spans(StepBeam(samples=1, max_line_tokens=2, sampling=Sampling(seed=1)))
    (result,) = engine.generate([[3]], lines, trace=True, max_new_tokens=8, ignore_eos=True, seed=0)
    assert result.trace.token[result.trace.paths[0]].tolist() == result.outputs[0].token_ids
    assert "".join(result.trace.to_frame().text[result.trace.paths[0]]).replace("<end>", "") == result.outputs[0].text


def test_an_inner_program_and_the_nodes_that_it_returns_draw_independently(engine):
    async def sampled(node):
        (node,) = await node.generate(Sampling(temperature=5.0), max_new_tokens=9)
        return node

    @decodelab.program
    async def inner(root):
        return await sampled((await root.generate(max_new_tokens=1))[0])

    async def outer(root):
        (first,) = await root.generate(inner())
        return first, await sampled(first[:1])

    first, second = inspected(outer, engine, ignore_eos=True)
    assert first.token_ids != second.token_ids


def test_a_kept_program_has_block_ranges(engine):
    (result,) = engine.generate([[3] * 20], in_spans(), keep_cache=True, ignore_eos=True)
    with engine.block_range("0") as blocks:
        assert list(blocks.token_ids) == result.prompt_ids + result.outputs[0].token_ids
    assert engine.release("0")


@pytest.mark.parametrize("strategy", [best_steps(2), wandering(2)], ids=repr)
def test_sound_programs_pass_the_check(strategy):
    report = check_strategy(strategy)
    assert report.passed, report
    assert "skipped" not in repr(report)


def test_the_check_finds_a_program_that_is_not_seeded_and_one_that_raises():
    @decodelab.program
    async def counting(node):
        calls.append(node)
        return await node.generate(Sampling(seed=len(calls)))

    @decodelab.program
    async def raising(node):
        return node.missing

    calls = []
    assert "node.random" in check_strategy(counting()).failures["repeats"]
    assert "AttributeError in raising (test_running.py" in check_strategy(raising()).failures["runs"]


def test_the_garbage_collectors_threshold_is_raised_only_while_programs_run():
    async def nested(node):
        return (
            gc.get_threshold()[0],
            await asyncio.to_thread(inspected, threshold, Engine(shared())),
            await threshold(node),
        )

    async def threshold(node):
        return gc.get_threshold()[0]

    before = gc.get_threshold()
    assert min(inspected(nested, Engine(shared()))) > before[0]
    assert gc.get_threshold() == before
