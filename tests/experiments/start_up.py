"""A command's start-up takes longer than a tiny model's run, so the tests do its unchanging parts only once.

Each cache holds what the real function returned. The tests that start a process run without them.
"""

import functools
import io
import pickle
from importlib import metadata

import omegaconf.base
from hydra._internal.hydra import Hydra
from jinja2 import Environment
from omegaconf import OmegaConf

_load, _get_mode, _compile = OmegaConf.load, Hydra.get_mode, Environment.compile
_configs, _modes, _templates = {}, {}, {}


def _parsed_config(file):
    """A copy, since Hydra changes what it has read."""
    if (text := file.read()) not in _configs:
        _configs[text] = pickle.dumps(_load(io.StringIO(text)))
    return pickle.loads(_configs[text])


def _mode(hydra, config_name, overrides):
    """Hydra composes the whole config an extra time to read `hydra.mode`, which only these overrides change."""
    own = [override for override in overrides if override.partition("=")[0] in ("experiment", "hydra.mode")]
    if (key := (config_name, *own)) not in _modes:
        _modes[key] = _get_mode(hydra, config_name, own)
    return _modes[key]


def _compiled_template(environment, source, name=None, filename=None, **options):
    if filename is None:  # a chat template, which transformers keeps by itself
        return _compile(environment, source, name, filename, **options)
    if (key := (source, filename, environment.autoescape)) not in _templates:
        _templates[key] = _compile(environment, source, name, filename, **options)
    return _templates[key]


_parsed_interpolation = functools.cache(omegaconf.base.parse)
_version = functools.cache(metadata.version)


def hasten(patch):
    patch.setattr(OmegaConf, "load", _parsed_config)
    patch.setattr(Hydra, "get_mode", _mode)
    patch.setattr(Environment, "compile", _compiled_template)
    patch.setattr(omegaconf.base, "parse", _parsed_interpolation)
    patch.setattr(metadata, "version", _version)
