"""Tasks for lm-evaluation-harness on local files, one for each kind of request."""

import json

import yaml

QUESTIONS = [{"question": f"{a} and {a + 3}?", "answer": f"So\n#### {2 * a + 3}"} for a in range(12)]
CHOICES = [
    {"text": f"Word {n} is", "options": ["a", "b c", " d", "long one"][n % 2 :], "label": n % 3} for n in range(12)
]
TEXTS = [{"text": "The cat sat on the mat. " * size} for size in (1, 2, 9)]


def write_tasks(folder, questions=QUESTIONS, choices=CHOICES, texts=TEXTS, **generation):
    tasks = {
        "sums": (
            questions,
            {
                "output_type": "generate_until",
                "doc_to_text": "Question: {{question}}\nAnswer:",
                "doc_to_target": "{{answer}}",
                "generation_kwargs": {"until": ["Question:", ":q", "e"], "max_gen_toks": 12} | generation,
                "metric_list": [{"metric": "exact_match", "regexes_to_ignore": ["(?s).*#### "]}],
            },
        ),
        "words": (
            choices,
            {
                "output_type": "multiple_choice",
                "doc_to_text": "{{text}}",
                "doc_to_choice": "options",
                "doc_to_target": "label",
                "metric_list": [{"metric": "acc"}],
            },
        ),
        "prose": (
            texts,
            {
                "output_type": "loglikelihood_rolling",
                "doc_to_text": "",
                "doc_to_target": "text",
                "metric_list": [{"metric": "bits_per_byte"}],
            },
        ),
    }
    folder.mkdir(exist_ok=True)
    for name, (records, config) in tasks.items():
        (data := folder / f"{name}.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
        source = {"data_files": {"test": str(data.resolve())}, "cache_dir": str(folder.resolve() / "cache")}
        config = {"task": name, "dataset_path": "json", "dataset_kwargs": source, "test_split": "test", **config}
        (folder / f"{name}.yaml").write_text(yaml.safe_dump(config))
    return str(folder)
