"""Swappable decoding strategies on one batched engine with a paged cache.

The names in `__all__` are the public API, and keep working in later releases. Everything else may change.
"""

from pathlib import Path

if not (Path(__file__).parent / "engine").is_dir():
    raise ImportError(
        "this clone has no symbolic links, so decodelab cannot run in place: install it with `pip install .`, "
        "then use the `decodelab` command, or Python, from another folder"
    )

from decodelab.decoding.beam_hf import BeamHF
from decodelab.decoding.beam_legacy import BeamLegacy
from decodelab.decoding.best_first import BestFirst
from decodelab.decoding.constrained_beam import ConstrainedBeam
from decodelab.decoding.contrastive_decoding import ContrastiveDecoding
from decodelab.decoding.contrastive_search import ContrastiveSearch
from decodelab.decoding.cot_decoding import CoTDecoding
from decodelab.decoding.deepconf import DeepConf
from decodelab.decoding.diverse_beam import DiverseBeam
from decodelab.decoding.dola import DoLa
from decodelab.decoding.drafters import Drafter, NgramDrafter
from decodelab.decoding.dvts import DVTS
from decodelab.decoding.greedy import Greedy
from decodelab.decoding.guidance import Guidance
from decodelab.decoding.node import Node
from decodelab.decoding.node_scores import score_nodes
from decodelab.decoding.phrase_ban import PhraseBan
from decodelab.decoding.power_sampling import PowerSampling
from decodelab.decoding.program import Program, program
from decodelab.decoding.rebase import REBASE
from decodelab.decoding.sampling import Sampling
from decodelab.decoding.scorers import Candidate
from decodelab.decoding.selection import MBR, BestOfN, MajorityVote
from decodelab.decoding.smc import SMC
from decodelab.decoding.soft_thinking import SoftThinking
from decodelab.decoding.speculative import Speculative
from decodelab.decoding.step_beam import StepBeam
from decodelab.decoding.stochastic_beam import StochasticBeam
from decodelab.engine.base.constants import KEEP
from decodelab.engine.base.errors import (
    BadExport,
    CacheError,
    ChainTooShort,
    SearchFailed,
    UnknownBlock,
    UnknownRequest,
    UnknownWindow,
)
from decodelab.engine.engine import Engine
from decodelab.engine.inputs.bounds import Bounds
from decodelab.engine.inputs.request import Request
from decodelab.engine.kv.ranges import BlockRange, Blocks
from decodelab.engine.processors.processor import Processor
from decodelab.engine.protocol.branches import Branches
from decodelab.engine.protocol.host_request import HostRequest
from decodelab.engine.protocol.rows import Rows
from decodelab.engine.protocol.strategy import Companion, Settings, Strategy, takes_batches
from decodelab.engine.results.compute import Compute
from decodelab.engine.results.result import Event, Output, RequestStats, Result, Stats, TokenDetails, Trace
from decodelab.grammar import JsonSchema, Regex
from decodelab.hf.drop_in import engine_of, generate
from decodelab.kernels.topk_topp import Warp
from decodelab.reward.reward_model import RewardModel
from decodelab.testing.check_strategy import StrategyReport, check_strategy
from decodelab.testing.toy import toy_model

__version__ = "0.2.0"

__all__ = [
    "DVTS",
    "KEEP",
    "MBR",
    "REBASE",
    "SMC",
    "BadExport",
    "BeamHF",
    "BeamLegacy",
    "BestFirst",
    "BestOfN",
    "BlockRange",
    "Blocks",
    "Bounds",
    "Branches",
    "CacheError",
    "Candidate",
    "ChainTooShort",
    "CoTDecoding",
    "Companion",
    "Compute",
    "ConstrainedBeam",
    "ContrastiveDecoding",
    "ContrastiveSearch",
    "DeepConf",
    "DiverseBeam",
    "DoLa",
    "Drafter",
    "Engine",
    "Event",
    "Greedy",
    "Guidance",
    "HostRequest",
    "JsonSchema",
    "MajorityVote",
    "NgramDrafter",
    "Node",
    "Output",
    "PhraseBan",
    "PowerSampling",
    "Processor",
    "Program",
    "Regex",
    "Request",
    "RequestStats",
    "Result",
    "RewardModel",
    "Rows",
    "Sampling",
    "SearchFailed",
    "Settings",
    "SoftThinking",
    "Speculative",
    "Stats",
    "StepBeam",
    "StochasticBeam",
    "Strategy",
    "StrategyReport",
    "TokenDetails",
    "Trace",
    "UnknownBlock",
    "UnknownRequest",
    "UnknownWindow",
    "Warp",
    "check_strategy",
    "engine_of",
    "generate",
    "program",
    "score_nodes",
    "takes_batches",
    "toy_model",
]
