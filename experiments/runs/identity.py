"""What keeps a run's identity the same from one release to the next: new keys and new source must not change it."""

import inspect
from collections.abc import Mapping
from typing import Any

# The keys that came after format 2, with the values that leave a run as it was without them.
_LATER_KEYS: dict[str, dict[str, tuple[object, ...]]] = {
    "generation": {
        "chat_template_kwargs": (None, {}),
        "continue_final_message": (None,),
        "add_special_tokens": (None,),
        "skip_special_tokens": (None, True),
        "truncate_prompt": (None,),
        "language": (None,),
        "task": (None,),
    },
    "data": {"image": (None,), "audio": (None,)},
    "model": {"trust_remote_code": (False,), "quantization_config": (None,), "tensor_parallel": (1,)},
    "benchmark": {"shorten": (1,)},
}

# Format 2 hashed the file behind every `_target_`. For decodelab's names and transformers' modules, the hashes of that
# time stand in for the files, whatever they hold now.
_STAND_INS = {
    "0443ea987108877b10080457d5aad702b4aa0c11182f14ac9083a803e6273094": "BeamHF",
    "dd49828f06d54f8efc5915b55b77d78886213609e5aca7b4e2a96b224fc5ceb4": "BeamLegacy",
    "93a2266076552afe4c74cad03c6f7cc8173355b41b05b94866ca765c914004a1": "BestFirst",
    "e7c3de3fccaf0c110e1775fccad548db3fcb511adf90cadff5a3cb440b3a1bd6": "ConstrainedBeam",
    "b0a25858bfa4e6a86f5fa6c49f020f3bffdaac40a4ad8530bb5fb5c639c134a5": "ContrastiveDecoding",
    "5ee2099c8b11558e6d28402833168e55330113d689beabacb05fa707498bd602": "ContrastiveSearch",
    "21a0f1d19c94e96692ffd232153754f16e5d898f9ff51a19cb112f02ffb79757": "DiverseBeam",
    "60f603cfac231651a7b2cfbb0c163efa433fc67e6d613e23ee677a592038cce1": "DoLa",
    "da753f4f380d24c8a632a816086c0c6b48e6fc764e6fe34bc3554c1514129e69": "ModelDrafter NgramDrafter",
    "d644cdd6c2b881ba2a1c1cb37ac12bf28da80b1b9acef1224e5b601165ebd9b3": "Greedy",
    "05c8dcf1e12187a4961a32d9f62e490168ed15e325c9c9fed6dbba8ac1b18b42": "Guidance",
    "7877e6f3f8824cf67b5aebdd7553b79f6262f97892b12a2e5db731c804b99d8d": "Sampling",
    "d93815471e1afbe4e78c6743433dd4101746d08cf87f71309b5b6200bb22fe41": "mean_logprob short_words",
    "11099cff5910e728869a4a1460fb07811293fb21e412f3663ef247715c9be635": "BestOfN MajorityVote chrf MBR",
    "256400c7ac5a82de6b76ed5a9d81ddb6ffecaa1488a8044993b5ea5ccb36a33d": "SMC",
    "92f798ad9fee8463c010016f0ab129ec0feb695ee6e119e513865d56f3b6e391": "Speculative",
    "a39648df8bb1c48329ed8c01913c22da25678d064ef1fcb9c2c2e627d885464e": "StepBeam",
    "187d57705b2fea676d69f7ad37a2677c637322680f5f26d62742172dbfdb4ef0": "StochasticBeam",
    "201b3ee2017293dde67b0ed73177516ae063da2ae1c8125dcd9a8d9c3bf60421": "JsonSchema Regex",
    "1610fe30336a2afd02ec507e18f72662ec51960fe04403c685ccaba034698c56": "last_number normalised pattern",
    "25e1faaed94a0fff1a243c7491268910d529f0d7052c362a110bf6a124c22ca6": "transformers.generation.logits_process",
    "0416e115d5bf8b3ba2370f8017c5f1546067913461e6a26072f3e21cab9ed15d": "transformers.generation.stopping_criteria",
    "bf68c4892b97c1ada620660e94d17f4013ae9f45b2d095253f98eb8c5eef0a70": "transformers.models.auto.auto_factory",
}


def without_later_defaults(config: Mapping[str, Any]) -> dict[str, Any]:
    """`config`, less the keys that format 2 lacked and that are at their defaults."""
    kept = dict(config)
    for section in kept.keys() & _LATER_KEYS.keys():
        defaults = _LATER_KEYS[section]
        kept[section] = {key: value for key, value in kept[section].items() if value not in defaults.get(key, ())}
    return kept


def stand_in(target: Any) -> list[str] | None:
    """What takes the place of the source's hashes, if `target` belongs to a release. None for anybody else's code."""
    module = getattr(inspect.getmodule(target), "__name__", "")
    if (package := module.partition(".")[0]) not in ("decodelab", "transformers"):
        return None
    name = getattr(target, "__name__", "") if package == "decodelab" else module
    return [stand_in for stand_in, names in _STAND_INS.items() if name in names.split()]
