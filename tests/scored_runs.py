"""Run folders with outputs that a test chooses, written and scored by the real code."""

from decodelab.experiments.runs.folder import RunFolder
from decodelab.experiments.scoring.scorer import Scorer


def target(name, **arguments):
    return {"_target_": f"decodelab.experiments.metrics.{name}", **arguments}


def line(texts, references=(), id=0, **record):
    """A word is a token. No texts make a prompt that failed."""
    outputs = [
        {"text": text, "token_ids": [1] * len(text.split()), "logprob": -len(text), "score": 0.0, "extras": {}}
        | {"finish_reason": "length" if text.endswith("...") else "eos"}
        for text in ([texts] if isinstance(texts, str) else texts)
    ]
    return {
        "id": str(id),
        "prompt": f"prompt {id}",
        "outputs": outputs,
        "error": None if outputs else "too long",
        "references": [references] if isinstance(references, str) else list(references),
        "record": record,
        "stats": {"prompt_tokens": 3, "rows": 5},
    }


def valued(values):
    return [line("text", id=id, value=value) for id, value in enumerate(values)]


def value(item):
    return item.record["value"]


VALUE = {"mine": {"_target_": "tests.scored_runs.value"}}


def save(folder, lines, metrics=VALUE, seed=0, **config):
    """Returns the scores."""
    config = {"decoding": {"_target_": "decodelab.Greedy"}, "seed": seed, **config}
    writer = RunFolder(folder, config)
    writer.start()
    writer.write_outputs(lines)
    size = {"encoder_decoder": False, "prompt_weights": 10, "row_weights": 100}
    facts = {"seconds": 2.5, "model_size": size, "chat_template": False, "prompts": len(lines)}
    run = writer.write_metrics({"experiment": "decode", "config": config, **facts})
    return Scorer(metrics).save(folder, run.metrics, run.lines())
