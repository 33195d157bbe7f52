from transformers import AutoModelForSequenceClassification

from decodelab.experiments.runs.folder import read_run
from tests.models import byte_tokenizer, tiny_config

QUICK = ["decoding=best_of_n", "decoding.base.n=2", "data.limit=2", "generation.max_new_tokens=3", "parity.limit=0"]


def test_a_reward_model_is_named_in_a_config_and_counts_in_the_costs(command):
    AutoModelForSequenceClassification.from_config(tiny_config(vocab_size=257)).save_pretrained("judge")
    byte_tokenizer().save_pretrained("judge")
    named = ["decoding.scorer._target_=decodelab.RewardModel", "+decoding.scorer.name_or_model=judge"]
    assert command(*QUICK, *named, "+decoding.scorer.label=LABEL_0")[0] == 0
    assert command(*QUICK, output_dir="plain")[0] == 0
    judged, plain = (read_run(folder).metrics["scores"] for folder in ("out", "plain"))
    assert judged["rows"]["value"] == plain["rows"]["value"] + 2
    assert judged["flops"]["value"] > 1.5 * plain["flops"]["value"]
    assert all(0 < output["score"] < 1 for line in read_run("out").lines() for output in line["outputs"])
