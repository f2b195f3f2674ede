"""Ranks that share one import of the trainer and transformers, which costs more than their runs."""

import multiprocessing

import ranks
import transformers

from dist_mars.train import launch, loop  # noqa: F401


def run(size, function, *args, **options):
    """As `ranks.run`. They are not forked from pytest, which may have threads or a GPU open."""
    ranks.run(1, _host, size, function, args, options, backend=None, timeout=280)


def _host(rank, folder, size, function, args, options):
    assert transformers.LlamaForCausalLM and transformers.AutoModelForCausalLM  # imported on use
    ranks.CONTEXT = multiprocessing.get_context("fork")
    ranks.run(size, function, *args, timeout=220, **options)
