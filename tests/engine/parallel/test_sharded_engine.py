import pytest

from decodelab import BeamHF, Engine, Greedy, Request, Sampling
from decodelab.engine.parallel.calls import Signature
from tests.engine.parallel import cases
from tests.models import tiny
from tests.ranks import World
from tests.references import assert_same

pytest.importorskip("transformers.distributed.tensor_parallel", reason="this transformers shards in another way")

FAMILIES = ["llama", "gemma2", "phi3", "olmo2", "qwen3_moe", "mixtral", "gpt_neox", "mistral", "qwen2"]
ASKED_FOR = ["greedy", "beam", "legacy beam", "sampling", "draft", "program", "processor"]


def saved(folder, family="qwen3", **changes):
    tiny(family, **{"num_key_value_heads": 4, "num_attention_heads": 8} | changes).save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Its vocabulary does not divide by the number of ranks."""
    return saved(tmp_path_factory.mktemp("model"), attention_bias=True)


@pytest.fixture(scope="module")
def two(tmp_path_factory):
    with World(2, tmp_path_factory.mktemp("two")) as world:
        yield world


@pytest.fixture(scope="module")
def four(tmp_path_factory):
    with World(4, tmp_path_factory.mktemp("four")) as world:
        yield world


def assert_as_in_one_process(world, folder, name, pace, preempts=False):
    expected, _ = cases.decode(cases.whole(folder), folder, name)
    each = world.run(cases.decode_sharded, folder, name, pace, preempts)
    for results, _ in each:
        assert_same(results, expected)
        assert [one.stats.compute for one in results] == [one.stats.compute for one in expected]
    return each[-1][1]


def usually(cases, quick=(), extended=()):
    """Ranks take turns on a test machine's few cores, so the other cases count as slow."""
    marks = dict.fromkeys(quick, ()) | dict.fromkeys(extended, pytest.mark.extended)
    return [pytest.param(case, marks=marks.get(case, pytest.mark.slow)) for case in cases]


@pytest.mark.parametrize(
    "name", usually(cases.CALLS, ["beam"], [*ASKED_FOR, "fed embeddings", "itself as a companion"])
)
@pytest.mark.parametrize("pace", usually(["in_step", "ahead"], ["ahead"]))
def test_two_ranks_give_a_single_processes_results(two, folder, name, pace):
    stats = assert_as_in_one_process(two, folder, name, pace)
    assert bool(stats.graphs) == (pace == "ahead")


@pytest.mark.parametrize("name", usually(ASKED_FOR, extended=["beam", "draft", "program"]))
@pytest.mark.parametrize("world", usually(["two", "four"], ["four"]))
def test_two_and_four_ranks_do_so_under_preemption(request, world, folder, name):
    assert assert_as_in_one_process(request.getfixturevalue(world), folder, name, "in_step", preempts=True).preemptions


@pytest.mark.parametrize("family", usually(FAMILIES, extended=["llama", "phi3"]))
def test_other_families(two, tmp_path, family):
    assert_as_in_one_process(
        two, saved(tmp_path, family, **{"head_dim": 4, "tie_word_embeddings": family == "llama"}), "beam", "in_step"
    )


@pytest.mark.parametrize("pace", usually(["in_step", "ahead"], ["ahead"]))
def test_each_rank_has_its_share_with_fused_layers_and_graphs(two, folder, pace):
    model = cases.whole(folder)
    expected = Engine(model).generate(cases.PROMPTS, BeamHF(3), max_new_tokens=8)
    for found in two.run(cases.shares, folder, pace):
        assert_same(found["results"], expected)
        assert found["results"][0].stats.cached_tokens == 12
        assert found["weights"] < 0.52 * model.num_parameters()
        assert (found["heads"], found["fused"], found["slow_paths"]) == ([2], 2, [])
        assert bool(found["graphs"]) == (pace == "ahead")


@pytest.mark.parametrize("closes", [True, False])
def test_no_graph_outlives_the_engines_close_or_the_script(two, folder, closes):
    for before, after in two.run(cases.graphs_at_the_end, folder, closes):
        assert before > after == 0


def test_ranks_that_are_not_seeded_alike_get_the_same_samples(two, folder):
    assert_same(*two.run(cases.unseeded, folder))


def test_callbacks_programs_and_their_tools_run_on_rank_0_alone(two, folder):
    (ran, results), (elsewhere, copies) = two.run(cases.callbacks, folder)
    assert (ran, elsewhere) == (["processor"] * 4 + ["on_result"] + ["tool"] * 4, [])
    assert_same(copies, results)
    assert copies[-1].outputs[0].extras["process"] == two.processes[0].pid


@pytest.mark.extended
def test_tasks_scores_streams_embeddings_a_next_turn_and_the_drop_in(two, folder):
    expected, ids = cases.other_calls(cases.whole(folder))
    for found, own_ids in two.run(cases.other_calls_sharded, folder):
        assert own_ids == ids
        for name, results in expected.items():
            assert_same(found[name], results)


def test_an_abort_on_rank_0_holds_for_all(two, folder):
    assert two.run(cases.an_abort, folder) == [[None, "the request was aborted"]] * 2


def test_every_rank_gets_an_error_and_the_engine_goes_on(two, folder):
    expected = Engine(cases.whole(folder)).generate(cases.PROMPTS, Greedy(), max_new_tokens=3)
    for results in two.run(cases.errors_that_all_ranks_get, folder):
        assert_same(results, expected)


def test_a_change_to_one_ranks_weights_empties_the_cache(two, folder):
    model = cases.whole(folder)
    model.model.layers[0].mlp.down_proj.weight.data[:, 24:] = 0
    for before, after in two.run(cases.a_change_on_one_rank, folder):
        assert (before[0].stats.cached_tokens, after[0].stats.cached_tokens) == (12, 0)
        assert_same(after, Engine(model).generate(cases.PROMPTS[:1], Greedy(), max_new_tokens=4))


@pytest.mark.slow
def test_no_pool_grows_beyond_what_every_rank_has_room_for(two, folder):
    expected = Engine(cases.whole(folder)).generate(cases.PROMPTS, Sampling(3), seed=0, max_new_tokens=40)
    each = two.run(cases.one_rank_short_of_memory, folder, 64)
    for results, preemptions, blocks in each:
        assert_same(results, expected)
        assert preemptions
        assert blocks == each[0][2] <= 64


@pytest.mark.extended
def test_fewer_kv_heads_than_ranks_are_refused_by_name(four, tmp_path):
    four.run(cases.too_few_heads, saved(tmp_path, num_key_value_heads=2))


@pytest.mark.parametrize("rank", usually([0, 1], extended=[1]))
def test_a_rank_that_fails_ends_the_others_with_its_cause(folder, tmp_path, rank):
    with World(2, tmp_path) as world:
        found = world.outcomes(cases.a_failure, folder, rank, "raises")
    assert (found[rank][0], found[1 - rank][0]) == ("raised", "ended")
    assert f"rank {rank} failed" in found[1 - rank][1]
    assert all("ZeroDivisionError: the cause" in said for _, said in found)


@pytest.mark.slow
@pytest.mark.parametrize("rank", [0, 1])
def test_a_rank_that_is_killed_hangs_no_other(folder, tmp_path, rank):
    with World(2, tmp_path) as world:
        found = world.outcomes(cases.a_failure, folder, rank, "killed")
    assert (found[rank][0], found[1 - rank][0]) == ("ended", "raised")


@pytest.mark.extended
def test_a_failure_does_not_end_the_ranks_that_start_after_it(tmp_path):
    with World(1, tmp_path) as world:
        assert world.run(cases.a_start_after_a_failure) == ["still running"]


@pytest.mark.extended
def test_ranks_that_are_given_other_prompts_are_told_so(folder, tmp_path):
    with World(2, tmp_path) as world:
        found = world.outcomes(cases.other_prompts, folder)
    assert all("rank 1 called generate with other arguments" in said for _, said in found)


@pytest.mark.gpu
def test_two_ranks_that_share_a_card_replay_their_graphs_around_gloo(two, folder):
    called = "logits_processor calls Python in every step"
    for name in "beam", "draft", "processor":
        stats = assert_as_in_one_process(two, folder, name, "ahead")
        assert (stats.graphs > 0, stats.slow_paths) == (True, [called] if name == "processor" else [])


def test_what_cannot_be_split_is_refused_before_it_is_loaded(folder, tmp_path):
    with pytest.raises(ValueError, match=r"the number of processes is 1\. .* torchrun --nproc-per-node N"):
        Engine.from_pretrained(folder, tensor_parallel=2)
    with pytest.raises(ValueError, match="it has an adapter"):
        Engine.from_pretrained(folder, tensor_parallel=2, adapter=folder)
    causes = {"t5": "it has an encoder", "gpt2": "transformers has no plan", "qwen3_5_text": "it has recurrent layers"}
    for family, cause in causes.items():
        tiny(family).config.save_pretrained(tmp_path / family)
        with pytest.raises(ValueError, match=cause):
            Engine.from_pretrained(tmp_path / family, tensor_parallel=2)


@pytest.mark.parametrize("backend", [*usually(["gloo"]), pytest.param("nccl", marks=pytest.mark.gpu)])
def test_the_sharded_path_on_one_rank_has_nccls_calls_in_its_graphs(folder, tmp_path, backend):
    with World(1, tmp_path, backend) as world:
        for name in "beam", "draft":
            ((results, stats, (first, _, last)),) = world.run(cases.forced_on_one_rank, folder, name)
            assert_same(results, cases.decode(cases.whole(folder), folder, name)[0])
            assert (first["plain"] > 0, first["captured"] > 0, stats.slow_paths) == (True, backend == "nccl", [])
            # Once all is captured, the host calls NCCL no more.
            assert (last["plain"] == 0, last["captured"]) == (backend == "nccl", 0)


def test_ranks_compare_a_requests_own_options_too():
    short, same, long = (Signature.of("generate", [Request([1], max_new_tokens=limit)]) for limit in (2, 2, 3))
    assert short == same != long
